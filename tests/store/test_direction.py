import pytest

from paceline.store.direction import higher_is_better

NAMES = {
    True: """val_accuracy val/acc acc1 Acc@5 eval_top1 BinaryAUROC BinaryF1Score macro-f1 mAP mIoU
        MeanIoU val_map50 R2Score rougeL rouge2 eval_exact_match episode_return ndcg@10 PSNR
        MatthewsCorrCoef roc_auc_score win_rate val_dice""",
    False: """loss val_loss Loss/val val_aux_loss previous_error top1_error dice_loss val_ppl
        reward_model/loss MeanSquaredError WordErrorRate cross_entropy brier_score val_rmse
        valLoss FID loss2 log_loss""",
    None: """val_metric score value step_time previous mapping accumulated lr grad_norm entropy
        neg_log_loss accuracy_drop reward_std loss_scale loss/accuracy 精度 _""",
}


@pytest.mark.parametrize("expected", NAMES)
def test_a_name_says_by_whole_words_which_way_is_better(expected):
    found = {name: higher_is_better(name) for name in NAMES[expected].split()}
    assert found == dict.fromkeys(found, expected)
