# One fold of a cross-validation, in which no sheet of digits is on both sides.
model: {_target_: digits.mlp, hidden: 128}
data:
  train: {_target_: digits.unbalanced}
  groups: {_target_: digits.sheets}
  folds: {_target_: sklearn.model_selection.StratifiedGroupKFold, n_splits: 5}
  fold: 0
plan: {epochs: 10, batch_size: 64, seed: 0}
loss: {_target_: torch.nn.CrossEntropyLoss}
metrics:
  accuracy: {_target_: torchmetrics.Accuracy, task: multiclass, num_classes: 10}
  auroc: {_target_: torchmetrics.AUROC, task: multiclass, num_classes: 10}
optimizer: {_target_: torch.optim.AdamW}
scheduler: {_target_: torch.optim.lr_scheduler.OneCycleLR, max_lr: 0.02}
run: {checkpoint: 5 epochs, device: cpu}
