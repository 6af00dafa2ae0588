model: {_target_: my_code.Net, hidden: 128}
data:
  train: {_target_: my_code.load, split: train}
  validation: {_target_: my_code.load, split: test}
plan: {epochs: 4, batch_size: [16, 32, 64, 128], seed: 0}
loss: {_target_: torch.nn.CrossEntropyLoss}
optimizer: {_target_: torch.optim.SGD, lr: 0.1}
scheduler: {_target_: torch.optim.lr_scheduler.OneCycleLR, max_lr: 0.1}  # its length comes from the plan
validate: 3/epoch
run: {checkpoint: 1 epoch, workers: 0}
