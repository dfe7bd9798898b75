# The resolved settings of each algorithm and preset. A case has those under `common`, then those
# under its algorithm's `base`, and then its own.
common: {
  seed: 0, cuda_graph: false, autocast: null, step_timeout: null, env_kwargs: {}, pixels: false,
  action_repeat: 1, step_limit: null, frame_stack: 1, eval_episodes: 10, checkpoint_minutes: 15.0,
  keep_checkpoints: 3, stop_timeout: 20.0, tensorboard: false, wandb: null, profile: false, profile_skip: 5,
  profile_warmup: 1, profile_record: 3, profile_workers: [], profile_shapes: false, profile_memory: false,
  profile_stacks: false, profile_cuda: true, normalize_obs: true, normalize_reward: true}
algorithms:
  ppo:
    base: {
      steps: 100000, num_envs: 8, workers: 0, eval_every: null, checkpoint_every: 10000, log_every: 1000,
      collector: local, rollout_steps: 128, max_lag: 2, max_restarts: 0, ray_address: null,
      ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, hidden: [64, 64], activation: tanh,
      encoder: null, gamma: 0.99, lr: 0.0015, anneal_lr: true, max_grad_norm: 0.5, entropy_coef: 0.0,
      value_coef: 0.5, log_std: 0.0, share: encoder, lam: 0.95, recurrent: null, memory_size: 64,
      sequence_length: null, epochs: 10, batch_size: 256, clip: 0.2, anneal_clip: false}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, checkpoint_every: 100000, log_every: 10000, rollout_steps: 256, lr: 0.0004,
      log_std: -0.7, batch_size: 128}
    atari on ALE/Pong-v5: {
      steps: 10000000, checkpoint_every: 1000000, log_every: 100000, hidden: [], normalize_reward: false,
      lr: 0.00025, entropy_coef: 0.01, epochs: 4, clip: 0.1}
  a2c:
    base: {
      steps: 200000, num_envs: 8, workers: 0, eval_every: null, checkpoint_every: 20000, log_every: 2000,
      collector: local, rollout_steps: 8, max_lag: 2, max_restarts: 0, ray_address: null, ray_async: false,
      ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, hidden: [64, 64], activation: tanh, encoder: null,
      gamma: 0.99, lr: 0.001, anneal_lr: true, max_grad_norm: 0.5, entropy_coef: 0.0, value_coef: 0.5,
      log_std: 0.0, share: encoder, lam: 0.95, recurrent: null, memory_size: 64, sequence_length: null}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, checkpoint_every: 100000, log_every: 10000, lr: 0.0007, log_std: -0.7}
    atari on ALE/Pong-v5: {
      steps: 10000000, num_envs: 16, checkpoint_every: 1000000, log_every: 100000, rollout_steps: 5,
      hidden: [], normalize_reward: false, lr: 0.0007, entropy_coef: 0.01, value_coef: 0.25, lam: 1.0}
  reinforce:
    base: {
      steps: 300000, num_envs: 8, workers: 0, eval_every: null, checkpoint_every: 30000, log_every: 3000,
      collector: local, rollout_steps: 64, max_lag: 2, max_restarts: 0, ray_address: null, ray_async: false,
      ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, hidden: [64, 64], activation: tanh, encoder: null,
      gamma: 0.99, lr: 0.0015, anneal_lr: true, max_grad_norm: 0.5, entropy_coef: 0.0, value_coef: 0.5,
      log_std: 0.0, share: encoder, baseline: true}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, checkpoint_every: 100000, log_every: 10000, log_std: -0.7}
    atari on ALE/Pong-v5: {
      steps: 10000000, checkpoint_every: 1000000, log_every: 100000, hidden: [], normalize_reward: false,
      lr: 0.00025, entropy_coef: 0.01}
  dqn:
    base: {
      steps: 100000, num_envs: 1, workers: 0, eval_every: null, checkpoint_every: 10000, log_every: 1000,
      collector: local, rollout_steps: 32, max_lag: null, max_restarts: 0, ray_address: null,
      ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, buffer_size: 1000000,
      warmup_steps: 10000, warmup_hold: 5, background: false, save_replay: true, publish_every: 20,
      hidden: [64, 64], activation: relu, encoder: null, gamma: 0.99, lr: 0.001, anneal_lr: true,
      max_grad_norm: 10.0, batch_size: 128, n_step: 5, prioritized: false, priority_alpha: 0.6,
      priority_beta: 0.4, updates_per_step: 0.25, double: true, dueling: true, huber: false,
      target_every: 100, epsilon: 0.05, exploration: 0.2}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {}
    atari on ALE/Pong-v5: {
      steps: 10000000, checkpoint_every: 1000000, log_every: 100000, buffer_size: 106292,
      warmup_steps: 20000, warmup_hold: 1, hidden: [], normalize_reward: false, lr: 0.0001,
      anneal_lr: false, batch_size: 32, n_step: 3, huber: true, target_every: 250, epsilon: 0.01,
      exploration: 0.1}
  ddpg:
    base: {
      steps: 50000, num_envs: 1, workers: 0, eval_every: null, checkpoint_every: 5000, log_every: 500,
      collector: local, rollout_steps: 8, max_lag: null, max_restarts: 0, ray_address: null,
      ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, buffer_size: 1000000, warmup_steps: 1000,
      warmup_hold: 1, background: false, save_replay: true, publish_every: 20, hidden: [128, 128],
      activation: relu, encoder: null, gamma: 0.99, lr: 0.001, anneal_lr: false, max_grad_norm: null,
      batch_size: 128, n_step: 1, prioritized: false, priority_alpha: 0.6, priority_beta: 0.4,
      updates_per_step: 1.0, tau: 0.005, noise: 0.2}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, checkpoint_every: 100000, log_every: 10000, warmup_steps: 25000, hidden: [256, 256],
      normalize_reward: false, lr: 0.0003, batch_size: 256, noise: 0.1}
    atari on ALE/Pong-v5: {
      buffer_size: 106292}
  td3:
    base: {
      steps: 50000, num_envs: 1, workers: 0, eval_every: null, checkpoint_every: 5000, log_every: 500,
      collector: local, rollout_steps: 8, max_lag: null, max_restarts: 0, ray_address: null,
      ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, buffer_size: 1000000, warmup_steps: 1000,
      warmup_hold: 1, background: false, save_replay: true, publish_every: 20, hidden: [128, 128],
      activation: relu, encoder: null, gamma: 0.99, lr: 0.001, anneal_lr: false, max_grad_norm: null,
      batch_size: 128, n_step: 1, prioritized: false, priority_alpha: 0.6, priority_beta: 0.4,
      updates_per_step: 1.0, tau: 0.005, noise: 0.2, actor_every: 2, target_noise: 0.2, noise_clip: 0.5}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, checkpoint_every: 100000, log_every: 10000, warmup_steps: 25000, hidden: [256, 256],
      normalize_reward: false, lr: 0.0003, batch_size: 256, noise: 0.1}
    atari on ALE/Pong-v5: {
      buffer_size: 106292}
  sac:
    base: {
      steps: 50000, num_envs: 1, workers: 0, eval_every: null, checkpoint_every: 5000, log_every: 500,
      collector: local, rollout_steps: 8, max_lag: null, max_restarts: 0, ray_address: null,
      ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, buffer_size: 1000000, warmup_steps: 1000,
      warmup_hold: 1, background: false, save_replay: true, publish_every: 20, hidden: [128, 128],
      activation: relu, encoder: null, gamma: 0.99, lr: 0.001, anneal_lr: false, max_grad_norm: null,
      batch_size: 128, n_step: 1, prioritized: false, priority_alpha: 0.6, priority_beta: 0.4,
      updates_per_step: 1.0, tau: 0.005, actor_lr: null, alpha: 0.2, learn_alpha: true,
      target_entropy: null}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, checkpoint_every: 100000, log_every: 10000, warmup_steps: 10000, hidden: [256, 256],
      normalize_reward: false, lr: 0.0003, batch_size: 256, alpha: 1.0}
    atari on ALE/Pong-v5: {
      steps: 5000000, checkpoint_every: 500000, log_every: 50000, buffer_size: 106292, warmup_steps: 20000,
      hidden: [], normalize_reward: false, lr: 0.0003, batch_size: 64, updates_per_step: 0.25, alpha: 0.05}
  redq:
    base: {
      steps: 10000, num_envs: 1, workers: 0, eval_every: null, checkpoint_every: 1000, log_every: 100,
      collector: local, rollout_steps: 1, max_lag: null, max_restarts: 0, ray_address: null,
      ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, buffer_size: 1000000, warmup_steps: 1000,
      warmup_hold: 1, background: false, save_replay: true, publish_every: 20, hidden: [64, 64],
      activation: relu, encoder: null, gamma: 0.99, lr: 0.001, anneal_lr: false, max_grad_norm: null,
      batch_size: 128, n_step: 1, prioritized: false, priority_alpha: 0.6, priority_beta: 0.4,
      updates_per_step: 5.0, tau: 0.005, actor_lr: null, alpha: 0.2, learn_alpha: true,
      target_entropy: null, actor_every: 5, critics: 10, subset: 2}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 300000, checkpoint_every: 30000, log_every: 3000, warmup_steps: 5000, hidden: [256, 256],
      normalize_reward: false, lr: 0.0003, batch_size: 256, updates_per_step: 20.0, alpha: 1.0,
      actor_every: 20}
    atari on ALE/Pong-v5: {
      steps: 100000, checkpoint_every: 10000, log_every: 1000, buffer_size: 106292, warmup_steps: 2000,
      hidden: [], normalize_reward: false, lr: 0.0003, batch_size: 64, alpha: 0.05}
  cql:
    base: {
      steps: 20000, num_envs: 8, workers: 0, eval_every: 2000, checkpoint_every: 2000, log_every: 200,
      hidden: [64, 64], activation: relu, encoder: null, gamma: 0.99, lr: 0.001, anneal_lr: false,
      max_grad_norm: null, batch_size: 128, n_step: 1, prioritized: false, priority_alpha: 0.6,
      priority_beta: 0.4, tau: 0.005, actor_lr: null, alpha: 0.2, learn_alpha: true, target_entropy: null,
      penalty: 0.5, samples: 4}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, eval_every: 100000, checkpoint_every: 100000, log_every: 10000,
      hidden: [256, 256, 256], normalize_reward: false, lr: 0.0003, batch_size: 256, actor_lr: 0.0001,
      alpha: 1.0, penalty: 5.0, samples: 10}
    atari on ALE/Pong-v5: {
      steps: 1000000, eval_every: 100000, checkpoint_every: 100000, log_every: 10000, hidden: [],
      normalize_reward: false, lr: 0.0001, batch_size: 32, penalty: 1.0}
  iql:
    base: {
      steps: 30000, num_envs: 8, workers: 0, eval_every: 3000, checkpoint_every: 3000, log_every: 300,
      hidden: [128, 128], activation: relu, encoder: null, gamma: 0.99, lr: 0.001, anneal_lr: true,
      max_grad_norm: null, batch_size: 128, n_step: 1, prioritized: false, priority_alpha: 0.6,
      priority_beta: 0.4, tau: 0.005, expectile: 0.8, beta: 10.0}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, eval_every: 100000, checkpoint_every: 100000, log_every: 10000, hidden: [256, 256],
      lr: 0.0003, anneal_lr: false, batch_size: 256, expectile: 0.7, beta: 3.0}
    atari on ALE/Pong-v5: {
      steps: 1000000, eval_every: 100000, checkpoint_every: 100000, log_every: 10000, hidden: [],
      normalize_reward: false, lr: 0.0001, batch_size: 32}
  dreamer:
    base: {
      steps: 30000, num_envs: 1, workers: 1, eval_every: null, checkpoint_every: 3000, log_every: 300,
      collector: async, rollout_steps: 16, max_lag: null, max_restarts: 0, ray_address: null,
      ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, buffer_size: 1000000, warmup_steps: 500,
      warmup_hold: 1, background: true, save_replay: true, publish_every: 10, train_ratio: 64,
      batch_size: 16, sequence_length: 16, horizon: 10, gamma: 0.97, lam: 0.95, vector_weight: 500.0,
      image_weight: 10.0, reward_weight: 150.0, continue_weight: 10.0, free_nats: 1.0, memory_size: 128,
      latents: 16, rssm_units: 64, units: 64, encoder_layers: 2, reward_layers: 1, actor_layers: 2,
      value_layers: 2, convolutions: strided, depth: 8, image_size: 32, fast_render: true, video: true,
      compile_backend: inductor, compile_mode: default, compile_losses: [world, actor, value], lr: 0.0015,
      actor_lr: 0.0006, value_lr: 0.002, max_grad_norm: 100.0, initial_std: 1.0, noise: 0.15}
    small on Pendulum-v1: {}
    paper on Pendulum-v1: {
      steps: 500000, checkpoint_every: 50000, log_every: 5000, warmup_steps: 2500, train_ratio: 500.0,
      batch_size: 50, sequence_length: 50, horizon: 15, gamma: 0.99, normalize_reward: false,
      vector_weight: 1.0, image_weight: 1.0, reward_weight: 1.0, continue_weight: 0.0, free_nats: 3.0,
      memory_size: 200, latents: 30, rssm_units: 200, units: 400, reward_layers: 2, actor_layers: 4,
      value_layers: 3, convolutions: v1, depth: 32, image_size: 64, fast_render: false, lr: 0.0006,
      actor_lr: 8.0e-05, value_lr: 8.0e-05, initial_std: 5.0, noise: 0.3}
    small on dmc/cartpole-swingup: {
      action_repeat: 4}
    paper on dmc/cartpole-swingup: {
      steps: 500000, action_repeat: 2, checkpoint_every: 50000, log_every: 5000, warmup_steps: 2500,
      train_ratio: 500.0, batch_size: 50, sequence_length: 50, horizon: 15, gamma: 0.99,
      normalize_reward: false, vector_weight: 1.0, image_weight: 1.0, reward_weight: 1.0,
      continue_weight: 0.0, free_nats: 3.0, memory_size: 200, latents: 30, rssm_units: 200, units: 400,
      reward_layers: 2, actor_layers: 4, value_layers: 3, convolutions: v1, depth: 32, image_size: 64,
      fast_render: false, lr: 0.0006, actor_lr: 8.0e-05, value_lr: 8.0e-05, initial_std: 5.0, noise: 0.3}
  dreamer-v3:
    base: {
      steps: 30000, num_envs: 1, workers: 1, eval_every: null, checkpoint_every: 3000, log_every: 300,
      collector: async, rollout_steps: 16, max_lag: null, max_restarts: 0, ray_address: null,
      ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, buffer_size: 1000000, warmup_steps: 500,
      warmup_hold: 1, background: true, save_replay: true, publish_every: 10, train_ratio: 64,
      batch_size: 16, sequence_length: 16, horizon: 10, gamma: 0.99, lam: 0.95, vector_weight: 5.0,
      image_weight: 10.0, reward_weight: 1.0, continue_weight: 1.0, free_nats: 1.0, memory_size: 128,
      latents: 8, rssm_units: 64, units: 64, encoder_layers: 2, reward_layers: 1, actor_layers: 2,
      value_layers: 2, convolutions: strided, depth: 8, image_size: 32, fast_render: true, video: true,
      compile_backend: inductor, compile_mode: default, compile_losses: [world, actor, value], classes: 16,
      blocks: 4, bins: 63, reach: 6.0, lr: 0.001, lr_warmup: 100, entropy_coef: 0.001}
    small on Pendulum-v1: {}
    size1m on Pendulum-v1: {
      steps: 500000, checkpoint_every: 50000, log_every: 5000, warmup_steps: 1024, train_ratio: 512.0,
      sequence_length: 64, horizon: 15, gamma: 0.996996996996997, normalize_obs: false,
      normalize_reward: false, vector_weight: 1.0, image_weight: 1.0, memory_size: 512, latents: 32,
      encoder_layers: 3, actor_layers: 3, value_layers: 3, convolutions: v3, depth: 4, image_size: 64,
      fast_render: false, classes: 4, blocks: 8, bins: 255, reach: 20.0, lr: 4.0e-05, lr_warmup: 1000,
      entropy_coef: 0.0003}
    size12m on Pendulum-v1: {
      steps: 500000, checkpoint_every: 50000, log_every: 5000, warmup_steps: 1024, train_ratio: 512.0,
      sequence_length: 64, horizon: 15, gamma: 0.996996996996997, normalize_obs: false,
      normalize_reward: false, vector_weight: 1.0, image_weight: 1.0, memory_size: 2048, latents: 32,
      rssm_units: 256, units: 256, encoder_layers: 3, actor_layers: 3, value_layers: 3, convolutions: v3,
      depth: 16, image_size: 64, fast_render: false, blocks: 8, bins: 255, reach: 20.0, lr: 4.0e-05,
      lr_warmup: 1000, entropy_coef: 0.0003}
    size25m on Pendulum-v1: {
      steps: 500000, checkpoint_every: 50000, log_every: 5000, warmup_steps: 1024, train_ratio: 512.0,
      sequence_length: 64, horizon: 15, gamma: 0.996996996996997, normalize_obs: false,
      normalize_reward: false, vector_weight: 1.0, image_weight: 1.0, memory_size: 3072, latents: 32,
      rssm_units: 384, units: 384, encoder_layers: 3, actor_layers: 3, value_layers: 3, convolutions: v3,
      depth: 24, image_size: 64, fast_render: false, classes: 24, blocks: 8, bins: 255, reach: 20.0,
      lr: 4.0e-05, lr_warmup: 1000, entropy_coef: 0.0003}
    size50m on Pendulum-v1: {
      steps: 500000, checkpoint_every: 50000, log_every: 5000, warmup_steps: 1024, train_ratio: 512.0,
      sequence_length: 64, horizon: 15, gamma: 0.996996996996997, normalize_obs: false,
      normalize_reward: false, vector_weight: 1.0, image_weight: 1.0, memory_size: 4096, latents: 32,
      rssm_units: 512, units: 512, encoder_layers: 3, actor_layers: 3, value_layers: 3, convolutions: v3,
      depth: 32, image_size: 64, fast_render: false, classes: 32, blocks: 8, bins: 255, reach: 20.0,
      lr: 4.0e-05, lr_warmup: 1000, entropy_coef: 0.0003}
    size200m on Pendulum-v1: {
      steps: 500000, checkpoint_every: 50000, log_every: 5000, warmup_steps: 1024, train_ratio: 512.0,
      sequence_length: 64, horizon: 15, gamma: 0.996996996996997, normalize_obs: false,
      normalize_reward: false, vector_weight: 1.0, image_weight: 1.0, memory_size: 8192, latents: 32,
      rssm_units: 1024, units: 1024, encoder_layers: 3, actor_layers: 3, value_layers: 3, convolutions: v3,
      depth: 64, image_size: 64, fast_render: false, classes: 64, blocks: 8, bins: 255, reach: 20.0,
      lr: 4.0e-05, lr_warmup: 1000, entropy_coef: 0.0003}
    small on dmc/cartpole-swingup: {
      action_repeat: 4}
    size1m on dmc/cartpole-swingup: {
      steps: 500000, action_repeat: 2, checkpoint_every: 50000, log_every: 5000, warmup_steps: 1024,
      train_ratio: 512.0, sequence_length: 64, horizon: 15, gamma: 0.996996996996997, normalize_obs: false,
      normalize_reward: false, vector_weight: 1.0, image_weight: 1.0, memory_size: 512, latents: 32,
      encoder_layers: 3, actor_layers: 3, value_layers: 3, convolutions: v3, depth: 4, image_size: 64,
      fast_render: false, classes: 4, blocks: 8, bins: 255, reach: 20.0, lr: 4.0e-05, lr_warmup: 1000,
      entropy_coef: 0.0003}
