"""The peers' side of each row. A function here is called after the workload of the same file and name, with
the keywords that the workload returned."""
