model:
  _target_: torch.nn.Sequential
  _args_:
    - {_target_: torch.nn.Linear, in_features: 64, out_features: 128}
    - {_target_: torch.nn.ReLU}
    - {_target_: torch.nn.Linear, in_features: 128, out_features: 10}
data:
  train: {_target_: paceline.cli.demo.digits}
  holdout: 0.2
plan: {epochs: 12, batch_size: [16, 16, 16, 32, 32, 32, 64, 64, 64, 128], seed: 0}
loss: {_target_: torch.nn.CrossEntropyLoss, label_smoothing: 0.1}
optimizer: {_target_: torch.optim.SGD, lr: 0.1}
scheduler: {_target_: torch.optim.lr_scheduler.OneCycleLR, max_lr: 0.3}
validate: 2/epoch
run: {checkpoint: 1 epoch, device: cpu}
