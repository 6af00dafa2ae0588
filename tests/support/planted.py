"""Faults planted in two real training scripts, and what `paceline debug` should say of each.

A fault strikes at step 13, after the checkpoint of step 10. The line to blame ends in `# here`.
"""

import textwrap
from dataclasses import dataclass
from pathlib import Path

import torch

from paceline import Plan
from support.reruns import Forked

SIZE, BATCH, STEP = 1024, 32, 13
PLAN = Plan(torch.arange(SIZE), batch_size=BATCH, steps=18)
A, B, C = (int(PLAN.indices(STEP)[place]) for place in (5, 20, 27))

CNN = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 4, 3, 2), nn.Conv2d(4, 8, 3, 2)
        self.norm, self.drop, self.extra = nn.BatchNorm2d(8), nn.Dropout(0.1), nn.Identity()
        self.head = nn.Linear(288, 10)

    def forward(self, images):
        features = self.norm(self.conv2(self.conv1(images).relu())).relu()
        return self.head(self.extra(self.drop(features.flatten(1))))

x, y = torch.load({data!r})
data, model = (x, y), Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

def loss_of(batch):
    return cross_entropy(model(batch[0]), batch[1])
"""

TRANSFORMER = """
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM
from transformers.utils.logging import set_verbosity_error

set_verbosity_error()
ids = torch.load({data!r})
labels, mask = ids.clone(), torch.ones_like(ids)
mask[::2, -4:], labels[::2, -4:] = 0, -100
data = dict(input_ids=ids, labels=labels, attention_mask=mask)
if {llama}:
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=130, **sizes))
else:
    model = GPT2LMHeadModel(GPT2Config(vocab_size=130, n_embd=32, n_layer=2, n_head=2))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

def loss_of(batch):
    return model(**batch).loss
"""

SCRIPT = """
import os, torch
from torch import nn
from torch.nn.functional import cross_entropy
from paceline import *

A, B, C, STEP, nan, inf = {constants}, float("nan"), float("inf")
torch.manual_seed(0)
{model}
def update(step):
    optimizer.zero_grad()
    total = 0.0
    for batch, weight in step.microbatches:
        loss = loss_of(batch) * weight
        loss.backward()
        total += loss.item() / step.weight
    optimizer.step()
    run.log(loss=total)

def train():
    for step in run:
        update(step)

planned, more = dict(batch_size={batch}, steps=18), dict()
options = dict(checkpoint="5 steps", keep=None)
{fault}
if torch.distributed.is_initialized():
    model = nn.parallel.DistributedDataParallel(model)
state = dict(model=model, optimizer=optimizer, **more)
with Run("run", Plan(data, **planned), state, **options) as run:
    train()
"""


@dataclass(frozen=True)
class Fault:
    """`samples` lists every right answer. `op` and `module` are parts of the right names."""

    code: str
    phase: str | None
    samples: tuple[tuple[int, ...], ...] = ((),)
    op: str | None = None
    module: str | None = None
    step: int | None = STEP  # None: the step of the first loss that is not finite, or the last
    model: str = "cnn"
    ranks: int = 1
    asked: range | None = None
    repeats: bool = True

    def plant(self, images, tokens=None):
        """Write train.py, and train. The arguments are files with the data."""
        model = CNN.format(data=str(images))
        if self.model != "cnn":
            model = TRANSFORMER.format(data=str(tokens), llama=self.model == "llama")
        constants, code = f"{A}, {B}, {C}, {STEP}", textwrap.dedent(self.code)
        script = SCRIPT.format(constants=constants, model=model, fault=code, batch=BATCH)
        Path("train.py").write_text(script)
        Forked(self.ranks).train()
        assert Path("run/run.json").exists(), Path("output.txt").read_text()

    def debug(self):
        return Forked(self.ranks).debug(self.asked)

    def mistakes(self, report):
        """All in which the report is not the right one."""
        origin = report["origin"] or {}
        checks = {
            "step": self.step in (None, report["step"]),
            "repeats": report["repeats"] == self.repeats,
            "samples": tuple(report["samples"]) in {tuple(sorted(s)) for s in self.samples},
            "phase": origin.get("phase") == self.phase,
            "op": self.op is None or self.op.lower() in (origin.get("op") or "").lower(),
            "module": self.module is None or (origin.get("module") or "").endswith(self.module),
            "line": "# here" not in self.code or origin.get("code", "").endswith("# here"),
        }
        return [name for name, is_right in checks.items() if not is_right]


ONE, ANY = ((A,),), tuple((int(index),) for index in PLAN.indices(STEP))
FIT = """
def train():
    fit(run, loss_of, {})
"""

DIVERGING = """
optimizer.param_groups[0]["lr"], planned["steps"] = 0.5, 32
def loss_of(batch):
    return (model(batch[0]) - nn.functional.one_hot(batch[1], 10)).square().sum(1).mean()
"""

FAULTS = {
    "a NaN pixel": Fault("x[A, 0, 3, 4] = nan", "batch", ONE),
    "an infinite pixel, under workers and microbatches": Fault(
        "x[A, 0, 3, 4] = inf; options |= dict(workers=2, microbatch_size=12)", "batch", ONE
    ),
    "three bad samples in a batch": Fault("x[[A, B, C], 0, 9] = nan", "batch", ((A, B, C),)),
    "a tenth of all samples are NaN": Fault(
        "x[::10] = nan",
        "batch",
        (tuple(int(index) for index in PLAN.indices(0) if index % 10 == 0),),
        step=0,
    ),
    "a transform divides a blank image by its deviation": Fault(
        """
        x[A] = 0
        def standardise(sample):
            return sample[0] / sample[0].std(), sample[1]  # here
        planned["transform"] = standardise
        """,
        "batch",
        ONE,
        "div",
    ),
    "a file cannot be read": Fault(
        """
        class Files:
            def __len__(self): return len(x)
            def __getitem__(self, index):
                if index == A:
                    raise OSError("image file is truncated")  # here
                return x[index], y[index]
        data, options["workers"] = Files(), 1
        """,
        "batch",
        ONE,
    ),
    "a sample has another shape": Fault(
        "data = list(zip(x, y)); data[A] = x[A, :, 1:], y[A]", "batch", ONE
    ),
    "a label out of range": Fault("y[A] = 10", "forward", ONE, "nll_loss"),
    "the script's own assertion": Fault(
        """
        x[A] *= 255
        def loss_of(batch):
            assert batch[0].max() <= 1, "not scaled"  # here
            return cross_entropy(model(batch[0]), batch[1])
        """,
        "forward",
        ONE,
    ),
    "the logarithm of a blank image, and the script refuses the NaN": Fault(
        """
        x[A] = 0
        class Brightness(nn.Module):
            def forward(self, images):
                return images - images.mean((1, 2, 3), keepdim=True).log()  # here
        model.conv1 = nn.Sequential(Brightness(), model.conv1)
        def loss_of(batch):
            loss = cross_entropy(model(batch[0]), batch[1])
            if not loss.isfinite():
                raise ValueError("the loss is NaN")
            return loss
        """,
        "forward",
        ONE,
        "log",
        "conv1.0",
    ),
    "a square root at 0: a finite loss and a NaN gradient": Fault(
        """
        x[A] = 0
        class Unit(nn.Conv2d):
            def forward(self, images):
                features = super().forward(images)
                length = features.square().sum((1, 2, 3), keepdim=True).sqrt()  # here
                return features / (length + 1)
        model.conv1 = Unit(1, 4, 3, 2, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        """,
        "backward",
        ONE,
        "sqrt",
        "conv1",
    ),
    "two equal samples, which fail only together": Fault(
        """
        x[B] = x[A]
        projection = nn.Linear(784, 4)
        more["projection"] = projection
        optimizer.add_param_group(dict(params=projection.parameters()))
        def loss_of(batch):
            points = projection(batch[0].flatten(1))
            one, other = torch.triu_indices(len(points), len(points), 1)
            distances = (points[one] - points[other]).square().sum(1).sqrt()  # here
            return cross_entropy(model(batch[0]), batch[1]) - 0.01 * distances.mean()
        """,
        "backward",
        ((A,), (B,)),
        "sqrt",
    ),
    "Adam with eps=0 divides 0 by 0": Fault(
        """
        with torch.no_grad():
            model.norm.bias[0] = -100  # a channel that never fires
        optimizer = torch.optim.Adam(model.parameters(), eps=0)
        """,
        "update",
        op="addcdiv",
        step=0,
    ),
    "a schedule that goes NaN, and a loss that is seldom logged": Fault(
        """
        import numpy as np
        rate = lambda step: float(np.sqrt(1 - step / (STEP - 0.5)))
        scheduler = more["scheduler"] = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
        def update(step):
            optimizer.zero_grad()
            (loss := loss_of(step.batch)).backward()
            optimizer.step()  # here
            scheduler.step()
            if step.index % 8 == 0:
                run.log(loss=loss)
        """,
        "update",
    ),
    "too high a rate": Fault(DIVERGING, "forward", step=None),
    "too high a rate in float16": Fault(
        DIVERGING + 'loss_of = torch.autocast("cpu", torch.float16)(loss_of)', "forward", step=None
    ),
    "too high a rate, and a softmax that overflows": Fault(
        """
        optimizer.param_groups[0]["lr"], planned["steps"] = 3, 32
        def loss_of(batch):
            logits = model(batch[0])
            total = logits.exp().sum(1).log()  # here
            return (total - logits.gather(1, batch[1][:, None])[:, 0]).mean()
        """,
        "forward",
        op="exp",
        step=None,
    ),
    "too high a rate, and a sigmoid that saturates": Fault(
        """
        optimizer.param_groups[0]["lr"] = 1
        def loss_of(batch):
            p, t = model(batch[0]).sigmoid(), nn.functional.one_hot(batch[1], 10)
            return -(t * p.log() + (1 - t) * (1 - p).log()).sum(1).mean()  # here
        """,
        "forward",
        op="log",
        step=None,
    ),
    "float16 overflows on one sample, under a GradScaler": Fault(
        'x[A] *= 1e6; more["scaler"] = torch.amp.GradScaler("cpu", 2.0**20)'
        + FIT.format('precision="fp16", clip_norm=1.0'),
        "forward",
        ONE,
        module="conv1",
    ),
    "a NaN in a compiled model": Fault(
        """
        x[A] = 0
        def loss_of(batch):
            images = batch[0] / batch[0].amax((1, 2, 3), keepdim=True)  # here
            return cross_entropy(model(images), batch[1])
        loss_of = torch.compile(loss_of, backend="aot_eager")
        """,
        "forward",
        ONE,
        "div",
    ),
    "a NaN on the second of two ranks": Fault("x[B, 0, 3, 4] = nan", "batch", ((B,),), ranks=2),
    "a label out of range on the second of two ranks": Fault(
        "y[B] = 10", "forward", ((B,),), "nll_loss", ranks=2
    ),
    "the logarithm of a blank image, under FSDP2": Fault(
        """
        from torch.distributed.fsdp import fully_shard
        x[B], nn.parallel.DistributedDataParallel = 0, lambda model: model
        optimizer = torch.optim.AdamW(fully_shard(model).parameters())
        def loss_of(batch):
            images = batch[0] - batch[0].mean((1, 2, 3), keepdim=True).log()  # here
            return cross_entropy(model(images), batch[1])
        """,
        "forward",
        ((B,),),
        "log",
        ranks=2,
    ),
    "every image of a batch is NaN": Fault(
        f"x[{PLAN.indices(STEP).tolist()}] = nan", "batch", (tuple(PLAN.indices(STEP).tolist()),)
    ),
    "a NaN from NumPy, in a transform": Fault(
        """
        import numpy as np
        x[A, 0, 0, 0] = -1
        planned["transform"] = lambda sample: (np.sqrt(sample[0].numpy()), sample[1])
        """,
        "batch",
        ONE,
    ),
    "missing values that the model masks, and one infinity that it does not": Fault(
        """
        x[:, 0, 0, 0], x[A, 0, 9, 9] = nan, inf
        def loss_of(batch):
            return cross_entropy(model(batch[0].where(~batch[0].isnan(), 0)), batch[1])
        """,
        "batch",
        ONE,
    ),
    "torch.where hides a division by 0 from the loss, but not from the gradient": Fault(
        """
        x[A] = 0
        def loss_of(batch):
            ink = batch[0].sum((1, 2, 3))[:, None] / 200
            scaled = model(batch[0]) / ink  # here
            return cross_entropy(torch.where(ink > 0, scaled, 0), batch[1])
        """,
        "backward",
        ONE,
        "div",
    ),
    "attention with every key masked, under activation checkpointing and bfloat16": Fault(
        """
        from torch.utils.checkpoint import checkpoint
        x[A], model.rows = 0, nn.MultiheadAttention(28, 2, batch_first=True)
        def attend(rows):
            return model.rows(rows, rows, rows, key_padding_mask=rows.sum(2) == 0)[0]  # here
        @torch.autocast("cpu", torch.bfloat16)
        def loss_of(batch):
            images = checkpoint(attend, batch[0][:, 0], use_reentrant=False)
            return cross_entropy(model(images[:, None]), batch[1])
        """,
        "forward",
        ONE,
        "softmax",
        "rows",
    ),
    "a distribution refuses a NaN": Fault(
        """
        x[A, 0, 3, 4] = nan
        def loss_of(batch):
            classes = torch.distributions.Categorical(logits=model(batch[0]))
            return -classes.log_prob(batch[1]).mean()
        """,
        "batch",
        ONE,
    ),
    "a NaN pixel, under L-BFGS and an EMA": Fault(
        """
        x[A, 0, 3, 4], more["ema"] = nan, torch.optim.swa_utils.AveragedModel(model)
        optimizer = torch.optim.LBFGS(model.parameters(), 0.05, max_iter=2)
        """
        + textwrap.indent(FIT.format(""), " " * 8),
        "batch",
        ONE,
    ),
    "a hand-written update divides by a gradient's norm of 0": Fault(
        """
        def update(step):
            model.zero_grad()
            (loss := loss_of(step.batch) * (step.index != STEP)).backward()
            with torch.no_grad():
                for each in model.parameters():
                    each -= 0.01 * each.grad / each.grad.norm()  # here
            run.log(loss=loss)
        """,
        "update",
        op="div",
    ),
    "a NaN in a model that Inductor has compiled": Fault(
        """
        x[A] = 0
        class Scaled(nn.Linear):
            def forward(self, images):
                return super().forward(images.flatten(1) / images.amax((1, 2, 3))[:, None])  # here
        model = torch.compile(Scaled(784, 10))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        """,
        "forward",
        ONE,
        "div",
    ),
    "a NaN in the validation data": Fault(
        "held = x[:64].clone(), y[:64]; held[0][7] = nan"
        + FIT.format('validation=Plan(held, batch_size=32), validate="14 steps"'),
        "forward",
    ),
    "a spike from one mislabelled image that is not scaled": Fault(
        "model.norm = nn.Identity(); x[A] *= 1e4; y[A] = (y[A] + 1) % 10",
        None,
        ONE,
        asked=range(11, 15),
    ),
    "a glitch that does not repeat": Fault(
        """
        usual = update
        def update(step):
            if step.index == STEP and not os.path.exists("has happened"):
                open("has happened", "w")
                model.head.weight.data[0, 0] = nan
            usual(step)
        """,
        None,
        repeats=False,
    ),
    "a NaN pixel, and first weights that are not seeded": Fault(
        """
        x[A, 0, 3, 4], options["checkpoint"] = nan, None
        torch.default_generator.seed(); model.head.reset_parameters()
        """,
        None,
        repeats=False,
    ),
    "GPT-2: every label of a batch is masked": Fault(
        f"labels[{PLAN.indices(STEP).tolist()}] = -100", "forward", ANY, "nll_loss", model="gpt2"
    ),
    "GPT-2: a token beyond the vocabulary": Fault(
        "ids[A, 7] = 500", "forward", ONE, "embedding", "transformer.wte", model="gpt2"
    ),
    "Llama: a rare token's embedding overflows float16": Fault(
        """
        ids[A, 7] = 129
        model.model.embed_tokens.weight.data[129] = 1e3
        class Naive(nn.Module):
            def forward(self, hidden):
                gate = hidden.half().exp()  # here
                return hidden * (gate / (1 + gate))
        model.model.layers[1].input_layernorm = Naive()
        """,
        "forward",
        ONE,
        "exp",
        "layers.1.input_layernorm",
        model="llama",
    ),
    "Llama: masked logits, one of which is a label": Fault(
        """
        labels[A, 7] = 129
        def loss_of(batch):
            logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1]
            logits = logits.masked_fill(torch.arange(130) >= 128, -inf)  # here
            return cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())
        """,
        "forward",
        ONE,
        "masked_fill",
        model="llama",
    ),
}
