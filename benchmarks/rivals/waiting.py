import json

from benchmarks.workloads.waiting import STEPS, python

SB3 = """
import json, sys
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

model = PPO("MlpPolicy", "CartPole-v1", seed=int(sys.argv[1]), device="cpu")
sizes, gather = [], model.rollout_buffer._get_samples
model.rollout_buffer._get_samples = lambda indices: sizes.append(len(indices)) or gather(indices)
model.learn(int(sys.argv[2]))

updates = max(int(state["step"]) for state in model.policy.optimizer.state.values())
mean = float(evaluate_policy(model, model.get_env(), 10)[0])
print(json.dumps({"steps": model.num_timesteps, "updates": updates, "rows": sum(sizes), "return": mean}))
"""


def whole_run(bench, side):
    timed, outcome = side("SB3", lambda seed: json.loads(python("-c", SB3, seed, STEPS)))
    bench.peer("SB3", timed, outcome, target=5, tolerance=0.02)  # each rounds up to its own rollouts
