"""Whether a higher or a lower value of a metric is better, as far as its name says."""

import re
from itertools import pairwise

_HIGHER = """acc accuracy top1 top5 precision recall sensitivity specificity f1 f2 fbeta fscore auc
auroc auprc aupr ap map iou miou dice jaccard mcc matthews kappa r2 corr corrcoef correlation
pearson pearsonr spearman spearmanr bleu sacrebleu chrf rouge rougel meteor cider bertscore em
exactmatch ndcg mrr hitrate psnr ssim snr sdr reward rewards return returns success winrate"""
_LOSSES = "loss losses error errors err"
_LOWER = f"""{_LOSSES} mse rmse mae mape smape msle nll logloss crossentropy bce ce kl kld
perplexity ppl bpc bpb bpd wer cer eer ece brier fid kid lpips regret cost"""
# With one of these the value is about the metric, as "accuracy_drop" and "reward_std" are.
_DERIVED = "neg negative minus inv inverse std gap drop diff delta change gain reduction scale"

_SAYS = dict.fromkeys(_HIGHER.split(), True) | dict.fromkeys(_LOWER.split(), False)
_WORD = re.compile(r"(?:[A-Z]+(?![a-z])|[A-Z]?[a-z]+)\d*")


def higher_is_better(name: str) -> bool | None:
    """True for a score, False for a loss or an error, and None if the name does not say which.

    Only whole words count. A name that has both kinds must end on the loss, as "dice_loss" does.

    >>> [higher_is_better(name) for name in ("val/BinaryAUROC", "previous_error", "val_metric")]
    [True, False, None]
    """
    words = [word.lower() for word in _WORD.findall(name.replace("IoU", "Iou"))]
    if not set(words).isdisjoint(_DERIVED.split()):
        return None
    joined = [first + second for first, second in pairwise(words)]  # as in "cross_entropy"
    stems = [word if word in _SAYS else word.rstrip("0123456789") for word in joined + words]
    known = [word for word in stems if word in _SAYS]
    if len({_SAYS[word] for word in known}) == 1 or (known and known[-1] in _LOSSES.split()):
        return _SAYS[known[-1]]
    return None
