from benchmarks.workloads.waiting import STEPS, python

SB3 = """
import sys
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
model = PPO("MlpPolicy", "CartPole-v1", seed=int(sys.argv[1]), device="cpu").learn(int(sys.argv[2]))
print("return:", evaluate_policy(model, model.get_env(), 10)[0])
"""


def whole_run(bench, side):
    bench.peer("SB3", side("SB3", lambda seed: python("-c", SB3, seed, STEPS)), lambda _: STEPS, target=5)
