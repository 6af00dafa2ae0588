#!/bin/sh
# Two configs by five folds by three seeds. Arguments, such as plan.epochs=20, go to every run.
set -e
for hidden in 8 128; do
  for fold in 0 1 2 3 4; do
    for seed in 0 1 2; do
      paceline train "$(dirname "$0")/folds.yaml" --dir "runs/study/h$hidden-f$fold-s$seed" \
        model.hidden=$hidden data.fold=$fold plan.seed=$seed "$@"
    done
  done
done
paceline compare runs/study --by val_auroc --mean-over data.fold,plan.seed --plot study.png
paceline test runs/study --on validation --at last --mean-over data.fold,plan.seed \
  --predictions out-of-fold.csv --markdown
