# The resolved settings of each algorithm and preset. A case has those under `common`, then those
# under its algorithm's `base`, and then its own.
common: {
  seed: 0, learners: 1, learner_timeout: 600.0, env_kwargs: {}, wrappers: [], transforms: [],
  actor_keys: null, critic_keys: null, frame_stack: 1, action_repeat: 1, action_bounds: null,
  step_limit: null, read_as: {}, standard_atari: true, pixels: false, step_timeout: null, agent_groups: {},
  share_policy: true, self_play: false, self_play_pool: 8, self_play_every: null, self_play_latest: 0.5,
  eval_episodes: 10, eval_env: null, eval_env_kwargs: {}, info_keys: [], callbacks: [], best_by: null,
  tensorboard: false, wandb: null, checkpoint_minutes: 15.0, keep_checkpoints: 3, stop_timeout: 20.0,
  init_from: null, init_checkpoint: latest, init_critics: true, cuda_graph: false, tf32: true,
  autocast: null, profile: false, profile_skip: 5, profile_warmup: 1, profile_record: 3,
  profile_workers: [], profile_shapes: false, profile_memory: false, profile_stacks: false,
  profile_cuda: true, normalize_reward: true}
algorithms:
  ppo:
    base: {
      steps: 100000, num_envs: 8, workers: 0, agent_ids: false, eval_every: null, log_every: 1000,
      checkpoint_every: 10000, lr: 0.0015, gamma: 0.99, hidden: [64, 64], critic_hidden: null,
      activation: tanh, layer_norm: false, encoder: null, encoder_kwargs: {}, normalize_obs: true,
      optimizer: adam, weight_decay: null, lr_schedule: null, anneal_lr: true, max_grad_norm: 0.5,
      rollout_steps: 128, collector: local, max_lag: 2, max_restarts: 0, stagger_episodes: false,
      ray_address: null, ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, entropy_coef: 0.0,
      value_coef: 0.5, log_std: 0.0, tanh_mean: false, critic_init: orthogonal, share: encoder, lam: 0.95,
      recurrent: null, memory_size: 64, sequence_length: null, epochs: 10, batch_size: 256, clip: 0.2,
      anneal_clip: false, value_clip: null, normalize_advantage: true, target_kl: null, desired_kl: 0.01}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, log_every: 10000, checkpoint_every: 100000, lr: 0.0004, rollout_steps: 256,
      log_std: -0.7, batch_size: 128}
    atari on ALE/Pong-v5: {
      steps: 10000000, read_as: {obs: image}, log_every: 100000, checkpoint_every: 1000000, lr: 0.00025,
      hidden: [], normalize_reward: false, entropy_coef: 0.01, epochs: 4, clip: 0.1}
    locomotion on HalfCheetah-v5: {
      steps: 288000, log_every: 2880, checkpoint_every: 28800, lr: 0.001, hidden: [512, 256, 128],
      activation: elu, normalize_reward: false, lr_schedule: adaptive, max_grad_norm: 1.0,
      rollout_steps: 24, stagger_episodes: true, entropy_coef: 0.01, value_coef: 1.0, critic_init: uniform,
      epochs: 5, batch_size: 48, value_clip: 0.2}
  a2c:
    base: {
      steps: 200000, num_envs: 8, workers: 0, agent_ids: false, eval_every: null, log_every: 2000,
      checkpoint_every: 20000, lr: 0.001, gamma: 0.99, hidden: [64, 64], critic_hidden: null,
      activation: tanh, layer_norm: false, encoder: null, encoder_kwargs: {}, normalize_obs: true,
      optimizer: rmsprop, weight_decay: null, lr_schedule: null, anneal_lr: true, max_grad_norm: 0.5,
      rollout_steps: 8, collector: local, max_lag: 2, max_restarts: 0, stagger_episodes: false,
      ray_address: null, ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, entropy_coef: 0.0,
      value_coef: 0.5, log_std: 0.0, tanh_mean: false, critic_init: orthogonal, share: encoder, lam: 0.95,
      recurrent: null, memory_size: 64, sequence_length: null}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, log_every: 10000, checkpoint_every: 100000, lr: 0.0007, log_std: -0.7}
    atari on ALE/Pong-v5: {
      steps: 10000000, num_envs: 16, read_as: {obs: image}, log_every: 100000, checkpoint_every: 1000000,
      lr: 0.0007, hidden: [], normalize_reward: false, rollout_steps: 5, entropy_coef: 0.01,
      value_coef: 0.25, lam: 1.0}
    locomotion on HalfCheetah-v5: {
      steps: 288000, log_every: 2880, checkpoint_every: 28800, stagger_episodes: true}
  impala:
    base: {
      steps: 300000, num_envs: 16, workers: 2, agent_ids: false, eval_every: null, log_every: 3000,
      checkpoint_every: 30000, lr: 0.002, gamma: 0.99, hidden: [64, 64], critic_hidden: null,
      activation: tanh, layer_norm: false, encoder: null, encoder_kwargs: {}, normalize_obs: true,
      optimizer: adam, weight_decay: null, lr_schedule: null, anneal_lr: true, max_grad_norm: 0.5,
      rollout_steps: 16, collector: async, max_lag: 1000000000, max_restarts: 0, stagger_episodes: false,
      ray_address: null, ray_async: true, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, entropy_coef: 0.003,
      value_coef: 0.5, log_std: 0.0, tanh_mean: false, critic_init: orthogonal, share: encoder, lam: 0.95,
      recurrent: null, memory_size: 64, sequence_length: null}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, log_every: 10000, checkpoint_every: 100000, lr: 0.0007, entropy_coef: 0.0,
      log_std: -0.7}
    atari on ALE/Pong-v5: {
      steps: 10000000, num_envs: 32, read_as: {obs: image}, log_every: 100000, checkpoint_every: 1000000,
      lr: 0.0006, hidden: [], normalize_reward: false, rollout_steps: 20, entropy_coef: 0.01,
      value_coef: 0.25, lam: 1.0}
    locomotion on HalfCheetah-v5: {
      steps: 576000, log_every: 5760, checkpoint_every: 57600}
  reinforce:
    base: {
      steps: 300000, num_envs: 8, workers: 0, agent_ids: false, eval_every: null, log_every: 3000,
      checkpoint_every: 30000, lr: 0.0015, gamma: 0.99, hidden: [64, 64], critic_hidden: null,
      activation: tanh, layer_norm: false, encoder: null, encoder_kwargs: {}, normalize_obs: true,
      optimizer: adam, weight_decay: null, lr_schedule: null, anneal_lr: true, max_grad_norm: 0.5,
      rollout_steps: 64, collector: local, max_lag: 2, max_restarts: 0, stagger_episodes: false,
      ray_address: null, ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, entropy_coef: 0.0,
      value_coef: 0.5, log_std: 0.0, tanh_mean: false, critic_init: orthogonal, share: encoder,
      baseline: true}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, log_every: 10000, checkpoint_every: 100000, log_std: -0.7}
    atari on ALE/Pong-v5: {
      steps: 10000000, read_as: {obs: image}, log_every: 100000, checkpoint_every: 1000000, lr: 0.00025,
      hidden: [], normalize_reward: false, entropy_coef: 0.01}
    locomotion on HalfCheetah-v5: {
      stagger_episodes: true}
  dqn:
    base: {
      steps: 100000, num_envs: 1, workers: 0, agent_ids: false, eval_every: null, log_every: 1000,
      checkpoint_every: 10000, lr: 0.001, gamma: 0.99, hidden: [64, 64], critic_hidden: null,
      activation: relu, layer_norm: false, encoder: null, encoder_kwargs: {}, normalize_obs: true,
      optimizer: adam, weight_decay: null, lr_schedule: null, anneal_lr: true, max_grad_norm: 10.0,
      rollout_steps: 32, collector: local, max_lag: null, max_restarts: 0, stagger_episodes: false,
      ray_address: null, ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60,
      updates_per_step: 0.25, device_replay: null, batch_size: 128, n_step: 2, prioritized: false,
      priority_alpha: 0.6, priority_beta: 0.4, buffer_size: 1000000, warmup_steps: 10000, warmup_hold: 5,
      background: false, publish_every: 20, save_replay: true, hindsight: false, hindsight_share: 0.8,
      recurrent: null, memory_size: 64, sequence_length: 8, burn_in: 4, dataset_share: 0.5, double: true,
      dueling: true, huber: false, target_every: 100, epsilon: 0.05, exploration: 0.2}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {}
    atari on ALE/Pong-v5: {
      steps: 10000000, read_as: {obs: image}, log_every: 100000, checkpoint_every: 1000000, lr: 0.0001,
      hidden: [], normalize_reward: false, anneal_lr: false, batch_size: 32, n_step: 3, buffer_size: 106292,
      warmup_steps: 20000, warmup_hold: 1, huber: true, target_every: 250, epsilon: 0.01, exploration: 0.1}
    locomotion on HalfCheetah-v5: {
      stagger_episodes: true}
  rainbow:
    base: {
      steps: 100000, num_envs: 8, workers: 0, agent_ids: false, eval_every: null, log_every: 1000,
      checkpoint_every: 10000, lr: 0.001, gamma: 0.99, hidden: [128, 64], critic_hidden: null,
      activation: relu, layer_norm: true, encoder: null, encoder_kwargs: {}, normalize_obs: true,
      optimizer: adamw, weight_decay: 0.1, lr_schedule: null, anneal_lr: true, max_grad_norm: 10.0,
      rollout_steps: 4, collector: local, max_lag: null, max_restarts: 0, stagger_episodes: false,
      ray_address: null, ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60,
      updates_per_step: 0.25, device_replay: null, batch_size: 64, n_step: 3, prioritized: true,
      priority_alpha: 0.3, priority_beta: 0.4, buffer_size: 1000000, warmup_steps: 10000, warmup_hold: 5,
      background: false, publish_every: 20, save_replay: true, hindsight: false, hindsight_share: 0.8,
      dataset_share: 0.5, distribution: categorical, atoms: 51, v_max: null, v_min: null, double: true,
      dueling: true, noisy: true, noise: 0.5, target_every: 100, epsilon: 0.0, exploration: 0.0}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {}
    atari on ALE/Pong-v5: {
      steps: 10000000, read_as: {obs: image}, log_every: 100000, checkpoint_every: 1000000, lr: 6.25e-05,
      hidden: [512], layer_norm: false, normalize_reward: false, optimizer: adam, weight_decay: null,
      anneal_lr: false, batch_size: 32, priority_alpha: 0.5, buffer_size: 106292, warmup_steps: 20000,
      warmup_hold: 1, target_every: 2000}
    locomotion on HalfCheetah-v5: {
      steps: 288000, log_every: 2880, checkpoint_every: 28800, stagger_episodes: true}
  ddpg:
    base: {
      steps: 50000, num_envs: 1, workers: 0, agent_ids: false, eval_every: null, log_every: 500,
      checkpoint_every: 5000, lr: 0.001, gamma: 0.99, hidden: [128, 128], critic_hidden: null,
      activation: relu, layer_norm: false, encoder: null, encoder_kwargs: {}, normalize_obs: true,
      optimizer: adam, weight_decay: null, lr_schedule: null, anneal_lr: false, max_grad_norm: null,
      rollout_steps: 8, collector: local, max_lag: null, max_restarts: 0, stagger_episodes: false,
      ray_address: null, ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, updates_per_step: 1.0,
      device_replay: null, batch_size: 128, n_step: 1, prioritized: false, priority_alpha: 0.6,
      priority_beta: 0.4, buffer_size: 1000000, warmup_steps: 1000, warmup_hold: 1, background: false,
      publish_every: 20, save_replay: true, hindsight: false, hindsight_share: 0.8, dataset_share: 0.5,
      tau: 0.005, noise: 0.2}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, log_every: 10000, checkpoint_every: 100000, lr: 0.0003, hidden: [256, 256],
      normalize_reward: false, batch_size: 256, warmup_steps: 25000, noise: 0.1}
    atari on ALE/Pong-v5: {
      read_as: {obs: image}, buffer_size: 106292}
    locomotion on HalfCheetah-v5: {
      stagger_episodes: true}
  td3:
    base: {
      steps: 50000, num_envs: 1, workers: 0, agent_ids: false, eval_every: null, log_every: 500,
      checkpoint_every: 5000, lr: 0.001, gamma: 0.99, hidden: [128, 128], critic_hidden: null,
      activation: relu, layer_norm: false, encoder: null, encoder_kwargs: {}, normalize_obs: true,
      optimizer: adam, weight_decay: null, lr_schedule: null, anneal_lr: false, max_grad_norm: null,
      rollout_steps: 8, collector: local, max_lag: null, max_restarts: 0, stagger_episodes: false,
      ray_address: null, ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, updates_per_step: 1.0,
      device_replay: null, batch_size: 128, n_step: 1, prioritized: false, priority_alpha: 0.6,
      priority_beta: 0.4, buffer_size: 1000000, warmup_steps: 1000, warmup_hold: 1, background: false,
      publish_every: 20, save_replay: true, hindsight: false, hindsight_share: 0.8, recurrent: null,
      memory_size: 64, sequence_length: 8, burn_in: 4, dataset_share: 0.5, tau: 0.005, noise: 0.2,
      actor_every: 2, target_noise: 0.2, noise_clip: 0.5}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, log_every: 10000, checkpoint_every: 100000, lr: 0.0003, hidden: [256, 256],
      normalize_reward: false, batch_size: 256, warmup_steps: 25000, noise: 0.1}
    atari on ALE/Pong-v5: {
      read_as: {obs: image}, buffer_size: 106292}
    locomotion on HalfCheetah-v5: {
      stagger_episodes: true}
  sac:
    base: {
      steps: 50000, num_envs: 1, workers: 0, agent_ids: false, eval_every: null, log_every: 500,
      checkpoint_every: 5000, lr: 0.001, gamma: 0.99, hidden: [128, 128], critic_hidden: null,
      activation: relu, layer_norm: false, encoder: null, encoder_kwargs: {}, normalize_obs: true,
      optimizer: adam, weight_decay: null, lr_schedule: null, anneal_lr: false, max_grad_norm: null,
      rollout_steps: 8, collector: local, max_lag: null, max_restarts: 0, stagger_episodes: false,
      ray_address: null, ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, updates_per_step: 1.0,
      device_replay: null, batch_size: 128, n_step: 1, prioritized: false, priority_alpha: 0.6,
      priority_beta: 0.4, buffer_size: 1000000, warmup_steps: 1000, warmup_hold: 1, background: false,
      publish_every: 20, save_replay: true, hindsight: false, hindsight_share: 0.8, recurrent: null,
      memory_size: 64, sequence_length: 8, burn_in: 4, dataset_share: 0.5, tau: 0.005, actor_lr: null,
      alpha: 0.2, learn_alpha: true, target_entropy: null}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, log_every: 10000, checkpoint_every: 100000, lr: 0.0003, hidden: [256, 256],
      normalize_reward: false, batch_size: 256, warmup_steps: 10000, alpha: 1.0}
    atari on ALE/Pong-v5: {
      steps: 5000000, read_as: {obs: image}, log_every: 50000, checkpoint_every: 500000, lr: 0.0003,
      hidden: [], normalize_reward: false, updates_per_step: 0.25, batch_size: 64, buffer_size: 106292,
      warmup_steps: 20000, alpha: 0.05}
    locomotion on HalfCheetah-v5: {
      stagger_episodes: true}
  redq:
    base: {
      steps: 10000, num_envs: 1, workers: 0, agent_ids: false, eval_every: null, log_every: 100,
      checkpoint_every: 1000, lr: 0.001, gamma: 0.99, hidden: [64, 64], critic_hidden: null,
      activation: relu, layer_norm: false, encoder: null, encoder_kwargs: {}, normalize_obs: true,
      optimizer: adam, weight_decay: null, lr_schedule: null, anneal_lr: false, max_grad_norm: null,
      rollout_steps: 1, collector: local, max_lag: null, max_restarts: 0, stagger_episodes: false,
      ray_address: null, ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, updates_per_step: 5.0,
      device_replay: null, batch_size: 128, n_step: 1, prioritized: false, priority_alpha: 0.6,
      priority_beta: 0.4, buffer_size: 1000000, warmup_steps: 1000, warmup_hold: 1, background: false,
      publish_every: 20, save_replay: true, hindsight: false, hindsight_share: 0.8, dataset_share: 0.5,
      actor_every: 5, critics: 10, subset: 2, tau: 0.005, actor_lr: null, alpha: 0.2, learn_alpha: true,
      target_entropy: null}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 300000, log_every: 3000, checkpoint_every: 30000, lr: 0.0003, hidden: [256, 256],
      normalize_reward: false, updates_per_step: 20.0, batch_size: 256, warmup_steps: 5000, actor_every: 20,
      alpha: 1.0}
    atari on ALE/Pong-v5: {
      steps: 100000, read_as: {obs: image}, log_every: 1000, checkpoint_every: 10000, lr: 0.0003,
      hidden: [], normalize_reward: false, batch_size: 64, buffer_size: 106292, warmup_steps: 2000,
      alpha: 0.05}
    locomotion on HalfCheetah-v5: {
      steps: 36000, log_every: 360, checkpoint_every: 3600, stagger_episodes: true, updates_per_step: 4.0}
  flash-sac:
    base: {
      steps: 50000, num_envs: 1, workers: 0, agent_ids: false, eval_every: null, log_every: 500,
      checkpoint_every: 5000, lr: 0.001, gamma: 0.99, hidden: [64], critic_hidden: null, activation: relu,
      layer_norm: false, encoder: null, encoder_kwargs: {}, normalize_obs: false, optimizer: adam,
      weight_decay: null, lr_schedule: cosine, anneal_lr: false, max_grad_norm: null, rollout_steps: 8,
      collector: local, max_lag: null, max_restarts: 0, stagger_episodes: false, ray_address: null,
      ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, updates_per_step: 1.0,
      device_replay: null, batch_size: 128, n_step: 1, prioritized: false, priority_alpha: 0.6,
      priority_beta: 0.4, buffer_size: 1000000, warmup_steps: 1000, warmup_hold: 1, background: false,
      publish_every: 20, save_replay: true, hindsight: false, hindsight_share: 0.8, dataset_share: 0.5,
      lr_floor: 0.05, atoms: 101, tau: 0.01, actor_every: 2, alpha: 0.01, target_entropy: null,
      longest_hold: 16}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, log_every: 10000, checkpoint_every: 100000, warmup_steps: 5000}
    atari on ALE/Pong-v5: {
      read_as: {obs: image}, buffer_size: 106292}
    locomotion on HalfCheetah-v5: {
      lr: 0.0003, hidden: [128, 128], critic_hidden: [256, 256], rollout_steps: 1, stagger_episodes: true,
      batch_size: 2048, n_step: 3, warmup_steps: 10000, lr_floor: 0.5}
    paper on Pendulum-v1: {
      steps: 1000000, log_every: 10000, checkpoint_every: 100000, lr: 0.0003, hidden: [128, 128],
      critic_hidden: [256, 256], batch_size: 512, warmup_steps: 10000, lr_floor: 0.5}
  bc:
    base: {
      steps: 20000, num_envs: 8, workers: 0, agent_ids: false, eval_every: 2000, log_every: 200,
      checkpoint_every: 2000, lr: 0.001, gamma: 0.99, hidden: [128, 128], critic_hidden: null,
      activation: relu, layer_norm: true, encoder: null, encoder_kwargs: {}, normalize_obs: true,
      optimizer: adam, weight_decay: null, lr_schedule: null, anneal_lr: true, max_grad_norm: null,
      batch_size: 128, n_step: 1, prioritized: false, priority_alpha: 0.6, priority_beta: 0.4,
      tanh_mean: true, log_std: -1.5}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 200000, eval_every: 20000, log_every: 2000, checkpoint_every: 20000, hidden: [256, 256],
      batch_size: 256}
    atari on ALE/Pong-v5: {
      steps: 200000, read_as: {obs: image}, eval_every: 20000, log_every: 2000, checkpoint_every: 20000,
      lr: 0.0001, hidden: [], batch_size: 32}
    locomotion on HalfCheetah-v5: {}
  td3-bc:
    base: {
      steps: 30000, num_envs: 8, workers: 0, agent_ids: false, eval_every: 3000, log_every: 300,
      checkpoint_every: 3000, lr: 0.001, gamma: 0.99, hidden: [128, 128], critic_hidden: null,
      activation: relu, layer_norm: false, encoder: null, encoder_kwargs: {}, normalize_obs: true,
      optimizer: adam, weight_decay: null, lr_schedule: null, anneal_lr: false, max_grad_norm: null,
      batch_size: 128, n_step: 1, prioritized: false, priority_alpha: 0.6, priority_beta: 0.4,
      value_weight: 2.5, tau: 0.005, actor_every: 2, target_noise: 0.2, noise_clip: 0.5}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, eval_every: 100000, log_every: 10000, checkpoint_every: 100000, lr: 0.0003,
      hidden: [256, 256], normalize_reward: false, batch_size: 256}
    atari on ALE/Pong-v5: {
      read_as: {obs: image}}
    locomotion on HalfCheetah-v5: {}
  cql:
    base: {
      steps: 20000, num_envs: 8, workers: 0, agent_ids: false, eval_every: 2000, log_every: 200,
      checkpoint_every: 2000, lr: 0.001, gamma: 0.99, hidden: [64, 64], critic_hidden: null,
      activation: relu, layer_norm: false, encoder: null, encoder_kwargs: {}, normalize_obs: true,
      optimizer: adam, weight_decay: null, lr_schedule: null, anneal_lr: false, max_grad_norm: null,
      batch_size: 128, n_step: 1, prioritized: false, priority_alpha: 0.6, priority_beta: 0.4, penalty: 0.5,
      samples: 4, tau: 0.005, actor_lr: null, alpha: 0.2, learn_alpha: true, target_entropy: null}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, eval_every: 100000, log_every: 10000, checkpoint_every: 100000, lr: 0.0003,
      hidden: [256, 256, 256], normalize_reward: false, batch_size: 256, penalty: 5.0, samples: 10,
      actor_lr: 0.0001, alpha: 1.0}
    atari on ALE/Pong-v5: {
      steps: 1000000, read_as: {obs: image}, eval_every: 100000, log_every: 10000, checkpoint_every: 100000,
      lr: 0.0001, hidden: [], normalize_reward: false, batch_size: 32, penalty: 1.0}
    locomotion on HalfCheetah-v5: {}
  iql:
    base: {
      steps: 30000, num_envs: 8, workers: 0, agent_ids: false, eval_every: 3000, log_every: 300,
      checkpoint_every: 3000, lr: 0.001, gamma: 0.99, hidden: [128, 128], critic_hidden: null,
      activation: relu, layer_norm: false, encoder: null, encoder_kwargs: {}, normalize_obs: true,
      optimizer: adam, weight_decay: null, lr_schedule: null, anneal_lr: true, max_grad_norm: null,
      batch_size: 128, n_step: 1, prioritized: false, priority_alpha: 0.6, priority_beta: 0.4, tau: 0.005,
      expectile: 0.8, beta: 10.0}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {
      steps: 1000000, eval_every: 100000, log_every: 10000, checkpoint_every: 100000, lr: 0.0003,
      hidden: [256, 256], anneal_lr: false, batch_size: 256, expectile: 0.7, beta: 3.0}
    atari on ALE/Pong-v5: {
      steps: 1000000, read_as: {obs: image}, eval_every: 100000, log_every: 10000, checkpoint_every: 100000,
      lr: 0.0001, hidden: [], normalize_reward: false, batch_size: 32}
    locomotion on HalfCheetah-v5: {}
  distill:
    base: {
      steps: 50000, num_envs: 8, workers: 0, agent_ids: false, eval_every: null, log_every: 500,
      checkpoint_every: 5000, lr: 0.001, gamma: 0.99, hidden: [64, 64], critic_hidden: null,
      activation: tanh, layer_norm: false, encoder: null, encoder_kwargs: {}, normalize_obs: true,
      optimizer: adam, weight_decay: null, lr_schedule: null, anneal_lr: true, max_grad_norm: 1.0,
      rollout_steps: 64, collector: local, max_lag: null, max_restarts: 0, stagger_episodes: false,
      ray_address: null, ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60,
      teacher_checkpoint: latest, noise: 0.1, epochs: 4, batch_size: 128, recurrent: null, memory_size: 64,
      sequence_length: 16}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {}
    atari on ALE/Pong-v5: {
      read_as: {obs: image}}
    locomotion on HalfCheetah-v5: {
      steps: 288000, log_every: 2880, checkpoint_every: 28800, hidden: [512, 256, 128], activation: elu,
      anneal_lr: false, max_grad_norm: null, rollout_steps: 120, stagger_episodes: true, epochs: 2,
      batch_size: 120, sequence_length: 15}
  dreamer:
    base: {
      steps: 30000, num_envs: 1, workers: 1, agent_ids: false, eval_every: null, log_every: 300,
      checkpoint_every: 3000, rollout_steps: 16, collector: async, max_lag: null, max_restarts: 0,
      stagger_episodes: false, ray_address: null, ray_async: false, ray_cpus: 1, ray_gpus: 0,
      ray_timeout: 60, buffer_size: 1000000, warmup_steps: 500, warmup_hold: 1, background: true,
      publish_every: 10, save_replay: true, image_size: 32, fast_render: true, train_ratio: 64,
      batch_size: 16, sequence_length: 16, stored_latents: true, horizon: 10, gamma: 0.97, lam: 0.95,
      normalize_obs: true, vector_weight: 500.0, image_weight: 10.0, reward_weight: 150.0,
      continue_weight: 10.0, free_nats: 1.0, memory_size: 128, latents: 16, rssm_units: 64, units: 64,
      encoder_layers: 2, reward_layers: 1, actor_layers: 2, value_layers: 2, convolutions: strided,
      depth: 8, video: true, compile_mode: default, compile_losses: [world, actor, value], lr: 0.0015,
      actor_lr: 0.0006, value_lr: 0.002, max_grad_norm: 100.0, initial_std: 1.0, noise: 0.15}
    small on Pendulum-v1: {}
    paper on Pendulum-v1: {
      steps: 500000, log_every: 5000, checkpoint_every: 50000, warmup_steps: 2500, image_size: 64,
      fast_render: false, train_ratio: 500.0, batch_size: 50, sequence_length: 50, horizon: 15, gamma: 0.99,
      normalize_reward: false, vector_weight: 1.0, image_weight: 1.0, reward_weight: 1.0, free_nats: 3.0,
      memory_size: 200, latents: 30, rssm_units: 200, units: 400, reward_layers: 2, actor_layers: 4,
      value_layers: 3, convolutions: v1, depth: 32, lr: 0.0006, actor_lr: 8.0e-05, value_lr: 8.0e-05,
      initial_std: 5.0, noise: 0.3}
    small on dmc/cartpole-swingup: {
      action_repeat: 4}
    paper on dmc/cartpole-swingup: {
      steps: 500000, action_repeat: 2, log_every: 5000, checkpoint_every: 50000, warmup_steps: 2500,
      image_size: 64, fast_render: false, train_ratio: 500.0, batch_size: 50, sequence_length: 50,
      horizon: 15, gamma: 0.99, normalize_reward: false, vector_weight: 1.0, image_weight: 1.0,
      reward_weight: 1.0, free_nats: 3.0, memory_size: 200, latents: 30, rssm_units: 200, units: 400,
      reward_layers: 2, actor_layers: 4, value_layers: 3, convolutions: v1, depth: 32, lr: 0.0006,
      actor_lr: 8.0e-05, value_lr: 8.0e-05, initial_std: 5.0, noise: 0.3}
  dreamer-v3:
    base: {
      steps: 30000, num_envs: 1, workers: 1, agent_ids: false, eval_every: null, log_every: 300,
      checkpoint_every: 3000, rollout_steps: 16, collector: async, max_lag: null, max_restarts: 0,
      stagger_episodes: false, ray_address: null, ray_async: false, ray_cpus: 1, ray_gpus: 0,
      ray_timeout: 60, buffer_size: 1000000, warmup_steps: 500, warmup_hold: 1, background: true,
      publish_every: 10, save_replay: true, image_size: 32, fast_render: true, train_ratio: 64,
      batch_size: 16, sequence_length: 16, stored_latents: true, horizon: 10, gamma: 0.99, lam: 0.95,
      normalize_obs: true, vector_weight: 5.0, image_weight: 10.0, reward_weight: 1.0, continue_weight: 1.0,
      free_nats: 1.0, memory_size: 128, latents: 8, rssm_units: 64, units: 64, encoder_layers: 2,
      reward_layers: 1, actor_layers: 2, value_layers: 2, convolutions: strided, depth: 8, video: true,
      compile_mode: default, compile_losses: [world, actor, value], classes: 16, blocks: 4, bins: 63,
      reach: 6.0, lr: 0.001, lr_warmup: 100, entropy_coef: 0.001, actor_unimix: 0.01}
    small on Pendulum-v1: {}
    size1m on Pendulum-v1: {
      steps: 500000, log_every: 5000, checkpoint_every: 50000, warmup_steps: 1024, image_size: 64,
      fast_render: false, train_ratio: 512.0, sequence_length: 64, horizon: 15, gamma: 0.996996996996997,
      normalize_obs: false, normalize_reward: false, vector_weight: 1.0, image_weight: 1.0,
      memory_size: 512, latents: 32, encoder_layers: 3, actor_layers: 3, value_layers: 3, convolutions: v3,
      depth: 4, classes: 4, blocks: 8, bins: 255, reach: 20.0, lr: 4.0e-05, lr_warmup: 1000,
      entropy_coef: 0.0003}
    size12m on Pendulum-v1: {
      steps: 500000, log_every: 5000, checkpoint_every: 50000, buffer_size: 584567, warmup_steps: 1024,
      image_size: 64, fast_render: false, train_ratio: 512.0, sequence_length: 64, horizon: 15,
      gamma: 0.996996996996997, normalize_obs: false, normalize_reward: false, vector_weight: 1.0,
      image_weight: 1.0, memory_size: 2048, latents: 32, rssm_units: 256, units: 256, encoder_layers: 3,
      actor_layers: 3, value_layers: 3, convolutions: v3, depth: 16, blocks: 8, bins: 255, reach: 20.0,
      lr: 4.0e-05, lr_warmup: 1000, entropy_coef: 0.0003}
    size25m on Pendulum-v1: {
      steps: 500000, log_every: 5000, checkpoint_every: 50000, buffer_size: 390015, warmup_steps: 1024,
      image_size: 64, fast_render: false, train_ratio: 512.0, sequence_length: 64, horizon: 15,
      gamma: 0.996996996996997, normalize_obs: false, normalize_reward: false, vector_weight: 1.0,
      image_weight: 1.0, memory_size: 3072, latents: 32, rssm_units: 384, units: 384, encoder_layers: 3,
      actor_layers: 3, value_layers: 3, convolutions: v3, depth: 24, classes: 24, blocks: 8, bins: 255,
      reach: 20.0, lr: 4.0e-05, lr_warmup: 1000, entropy_coef: 0.0003}
    size50m on Pendulum-v1: {
      steps: 500000, log_every: 5000, checkpoint_every: 50000, buffer_size: 292625, warmup_steps: 1024,
      image_size: 64, fast_render: false, train_ratio: 512.0, sequence_length: 64, horizon: 15,
      gamma: 0.996996996996997, normalize_obs: false, normalize_reward: false, vector_weight: 1.0,
      image_weight: 1.0, memory_size: 4096, latents: 32, rssm_units: 512, units: 512, encoder_layers: 3,
      actor_layers: 3, value_layers: 3, convolutions: v3, depth: 32, classes: 32, blocks: 8, bins: 255,
      reach: 20.0, lr: 4.0e-05, lr_warmup: 1000, entropy_coef: 0.0003}
    size200m on Pendulum-v1: {
      steps: 500000, log_every: 5000, checkpoint_every: 50000, buffer_size: 146398, warmup_steps: 1024,
      image_size: 64, fast_render: false, train_ratio: 512.0, sequence_length: 64, horizon: 15,
      gamma: 0.996996996996997, normalize_obs: false, normalize_reward: false, vector_weight: 1.0,
      image_weight: 1.0, memory_size: 8192, latents: 32, rssm_units: 1024, units: 1024, encoder_layers: 3,
      actor_layers: 3, value_layers: 3, convolutions: v3, depth: 64, classes: 64, blocks: 8, bins: 255,
      reach: 20.0, lr: 4.0e-05, lr_warmup: 1000, entropy_coef: 0.0003}
    small on dmc/cartpole-swingup: {
      action_repeat: 4}
    size1m on dmc/cartpole-swingup: {
      steps: 500000, action_repeat: 2, log_every: 5000, checkpoint_every: 50000, warmup_steps: 1024,
      image_size: 64, fast_render: false, train_ratio: 512.0, sequence_length: 64, horizon: 15,
      gamma: 0.996996996996997, normalize_obs: false, normalize_reward: false, vector_weight: 1.0,
      image_weight: 1.0, memory_size: 512, latents: 32, encoder_layers: 3, actor_layers: 3, value_layers: 3,
      convolutions: v3, depth: 4, classes: 4, blocks: 8, bins: 255, reach: 20.0, lr: 4.0e-05,
      lr_warmup: 1000, entropy_coef: 0.0003}
  mappo:
    base: {
      steps: 1000000, num_envs: 32, workers: 0, agent_ids: false, eval_every: null, log_every: 10000,
      checkpoint_every: 100000, lr: 0.002, gamma: 0.95, hidden: [64, 64], critic_hidden: null,
      activation: tanh, layer_norm: false, encoder: null, encoder_kwargs: {}, normalize_obs: true,
      optimizer: adam, weight_decay: null, lr_schedule: null, anneal_lr: true, max_grad_norm: 0.5,
      rollout_steps: 64, collector: local, max_lag: 2, max_restarts: 0, stagger_episodes: false,
      ray_address: null, ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60, entropy_coef: 0.005,
      value_coef: 0.5, log_std: 0.0, tanh_mean: false, critic_init: orthogonal, share: encoder, lam: 0.95,
      recurrent: null, memory_size: 64, sequence_length: null, epochs: 10, batch_size: 256, clip: 0.2,
      anneal_clip: false, value_clip: null, normalize_advantage: true, target_kl: null, desired_kl: 0.01}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {}
    atari on ALE/Pong-v5: {
      read_as: {obs: image}}
    locomotion on HalfCheetah-v5: {
      steps: 1152000, log_every: 11520, checkpoint_every: 115200, stagger_episodes: true, batch_size: 512}
  qmix:
    base: {
      steps: 500000, num_envs: 8, workers: 0, agent_ids: true, eval_every: null, log_every: 5000,
      checkpoint_every: 50000, lr: 0.001, gamma: 0.99, hidden: [64, 64], critic_hidden: null,
      activation: relu, layer_norm: false, encoder: null, encoder_kwargs: {}, normalize_obs: true,
      optimizer: adam, weight_decay: null, lr_schedule: null, anneal_lr: true, max_grad_norm: 10.0,
      rollout_steps: 8, collector: local, max_lag: null, max_restarts: 0, stagger_episodes: false,
      ray_address: null, ray_async: false, ray_cpus: 1, ray_gpus: 0, ray_timeout: 60,
      updates_per_step: 0.25, device_replay: null, batch_size: 128, n_step: 1, prioritized: false,
      priority_alpha: 0.6, priority_beta: 0.4, buffer_size: 100000, warmup_steps: 5000, warmup_hold: 1,
      background: false, publish_every: 20, save_replay: true, mixer: qmix, mixer_width: 32, double: true,
      target_every: 200, epsilon: 0.05, exploration: 0.4}
    classic on Pendulum-v1: {}
    mujoco on HalfCheetah-v5: {}
    atari on ALE/Pong-v5: {
      read_as: {obs: image}}
    locomotion on HalfCheetah-v5: {
      stagger_episodes: true}
