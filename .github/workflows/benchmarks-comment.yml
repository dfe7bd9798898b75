# This may write, so it checks nothing out, and treats the table as text. It finds the pull request by its
# commit, not by anything that the pull request's code could have written.
name: Benchmarks comment

on:
  workflow_run:
    workflows: [Benchmarks]
    types: [completed]

permissions: {}

jobs:
  comment:
    if: github.event.workflow_run.event == 'pull_request' && github.event.workflow_run.conclusion == 'success'
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      actions: read
      pull-requests: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
      RUN_ID: ${{ github.event.workflow_run.id }}
      HEAD_SHA: ${{ github.event.workflow_run.head_sha }}
    steps:
      - run: gh run download "$RUN_ID" --name comparison
      - run: |
          number=$(gh api --paginate "repos/$GH_REPO/pulls" --jq '.[] | select(.head.sha == env.HEAD_SHA) | .number' | sed -n 1p)
          if [ -n "$number" ]; then
            head -c 60000 comparison.md | gh pr comment "$number" --body-file - --edit-last --create-if-none
          fi
