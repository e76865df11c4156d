"""Small models with a known AMP fault, or with something that only looks like one.

Each case is a network `front`, a module `suspect` and a network `back`, unless it builds its own.
"""

import dataclasses
import math
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

FP16, BF16 = torch.float16, torch.bfloat16
CASES = {}


@dataclasses.dataclass
class Case:
    make: object
    dtype: torch.dtype
    faults: dict  # module -> acceptable kinds

    def build(self, seed=0):
        torch.manual_seed(seed)
        return self.make()


def case(dtype, faults=None, **by_name):
    def register(make):
        kinds = {name: text.split() for name, text in ((faults or {}) | by_name).items()}
        CASES[make.__name__] = Case(make, dtype, kinds)
        return make

    return register


class Apply(nn.Module):
    """`function(self, x)` as a module with these members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def chain(**modules):
    return nn.Sequential(OrderedDict(modules))


def mlp(inputs, outputs, gain=1.0):
    net = nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))
    net[2].weight.data *= gain
    return net


def classifying(model, x=None):
    x = torch.randn(48, 16) if x is None else x
    labels = torch.arange(len(x)) % 4
    return model, lambda model: F.cross_entropy(model(x), labels)


def around(function, gain=1.0, width=32, **members):
    suspect = Apply(function, **members)
    return classifying(chain(front=mlp(16, 32, gain), suspect=suspect, back=mlp(width, 4)))


def rms_norm(_, x):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


def robust_steps(_, x):
    steps = x - x.cummax(1).values
    return (steps * steps + 1e-12).sqrt()


def attention(self, x):
    q, k, v = self.qkv(x).chunk(3, -1)
    return (q @ k.T / self.divisor).softmax(-1) @ v


@case(FP16, first="overflow", second="overflow")
def two_raw_inputs_overflow_apart():
    def join(self, x):
        sides = self.first(3e5 * x[:, :8].abs()), self.second(9e5 * x[:, 8:].abs())
        return self.back(F.layer_norm(torch.cat(sides, 1), [32]))

    return classifying(
        Apply(join, first=nn.Linear(8, 16), second=nn.Linear(8, 16), back=mlp(32, 4))
    )


@case(FP16, norm="overflow", log="underflow")
def one_fault_hides_behind_the_cure_of_another():
    norm = Apply(lambda _, x: rms_norm(_, x).to(x.dtype))
    log = Apply(lambda _, x: (x.relu() + 1e-9).log() / 20)
    return classifying(chain(front=mlp(16, 32, 3000.0), norm=norm, log=log, back=mlp(32, 4)))


@case(BF16, suspect="rounding")
def a_causal_mask_from_half_positions():
    def average_the_past(_, x):
        times = torch.arange(4000, 4000 + len(x)).to(x.dtype)
        return (times[:, None] >= times).to(x.dtype) @ x / 8

    return around(average_the_past)


@case(FP16, suspect="overflow")
def a_checkpointed_function_overflows():
    def block(self, x):
        return checkpoint(lambda x: self.layer(rms_norm(self, x)), x, use_reentrant=False)

    return around(block, gain=3000.0, layer=nn.Linear(32, 32))


@case(BF16)
def a_sparse_buffer():
    graph = Apply(lambda self, x: torch.sparse.mm(self.edges, x))
    graph.register_buffer("edges", torch.eye(48).to_sparse())
    return classifying(chain(graph=graph, back=mlp(16, 4)))


@case(BF16)
def a_jacobian_by_torch_func():
    x = torch.randn(16, 8)
    return mlp(8, 1), lambda model: torch.func.vmap(torch.func.jacrev(model))(x).square().mean()


# Overflow


@case(FP16, suspect="overflow")
def squares_overflow_silently():
    return around(rms_norm, gain=500)


@case(FP16, suspect="overflow")
def attention_scores_overflow_before_scaling():
    return around(attention, gain=700, qkv=nn.Linear(32, 96), divisor=1e5)


@case(FP16, suspect="overflow")
def a_mask_of_minus_1e9_blanks_whole_rows():
    hidden = (torch.arange(48) % 5 == 0)[:, None].expand(48, 32)
    return around(lambda _, x: (x + hidden.to(x.dtype) * -1e9).softmax(-1) * 30)


@case(FP16, suspect="overflow")
def variance_overflows():
    return around(lambda _, x: x / x.var(-1, keepdim=True).sqrt(), gain=1200)


@case(FP16, suspect="overflow")
def box_areas_overflow():
    def overlap(_, x):
        sides = 150 + 250 * x.sigmoid()
        return sides * sides.roll(1, 1) / 1e4 - 7

    return around(overlap, gain=5)


@case(FP16, {"front.0": "overflow"})
def raw_inputs_overflow():
    front = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.ReLU())
    return classifying(chain(front=front, back=mlp(32, 4)), 4e4 * torch.randn(48, 16))


@case(FP16, front="overflow")
def activations_stay_too_large_for_several_layers():
    front = nn.Sequential(
        nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)
    )
    model = chain(front=front, norm=nn.LayerNorm(32), back=mlp(32, 4))
    return classifying(model, 1e7 * torch.randn(48, 16))


@case(FP16, {"layers.1": "overflow", "layers.5": "overflow"})
def two_of_three_equal_norms_overflow():
    layers = [x for gain in (600, 1, 600) for x in (mlp(16, 16, gain), Apply(rms_norm))]
    return classifying(chain(layers=nn.Sequential(*layers), back=mlp(16, 4)))


@case(FP16, suspect="overflow")
def an_overflow_trips_an_assertion():
    def checked(_, x):
        squares = x * x
        assert squares.isfinite().all()
        return squares / 1e4

    return around(checked, gain=600)


@case(FP16, {"suspect.norm": "overflow"})
def an_overflow_under_activation_checkpointing():
    def recomputed(self, x):
        return checkpoint(lambda x: self.norm(self.layer(x)), x, use_reentrant=False)

    return around(recomputed, layer=mlp(32, 32, 3000), norm=Apply(rms_norm))


@case(FP16, suspect="overflow")
def an_overflow_in_place():
    def normalise(_, x):
        squares = x.detach().clone()
        squares[:, :24].mul_(x.detach()[:, :24])
        return x / squares[:, :24].mean(-1, keepdim=True).sqrt()

    return around(normalise, gain=600)


# Underflow, and gradients that are not finite


@case(FP16, suspect="underflow")
def an_epsilon_vanishes_before_a_logarithm():
    return around(lambda _, x: (x.relu() + 1e-10).log() * 0.05)


@case(FP16, suspect="underflow")
def an_epsilon_is_made_in_half():
    empty = (torch.arange(48) % 6 == 0)[:, None]

    def share(_, x):
        x = x.abs().masked_fill(empty, 0)
        return x / (x.mean(-1, keepdim=True) + x.new_tensor(1e-9))

    return around(share)


@case(FP16, suspect="underflow nan_gradient")
def small_features_vanish_when_squared():
    def normalise(_, x):
        x = x * 3e-4
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True).float() + 1e-12)

    return around(normalise)


@case(FP16, suspect="nan_gradient")
def a_root_of_zero():
    return around(robust_steps)


@case(FP16, side="underflow")
def a_faint_branch_loses_its_gradients():
    def losses(self, x, labels):
        faint = 1e-11 * F.mse_loss(self.side(x), x)
        return F.cross_entropy(self.main(x), labels) + faint

    model, x = Apply(losses, main=mlp(16, 4), side=mlp(16, 16)), torch.randn(48, 16)
    return model, lambda model: model(x, torch.arange(48) % 4)


# Rounding


@case(BF16, suspect="rounding")
def positions_are_counted_in_half():
    def rotate(_, x):
        angles = torch.arange(900, 948, dtype=x.dtype)[:, None] * torch.linspace(1, 0.1, 32).to(x)
        return x * angles.cos() + x.roll(1, 1) * angles.sin()

    return around(rotate, gain=4)


@case(BF16, suspect="rounding")
def variance_cancels():
    def standardise(_, x):
        x = x + 6
        mean = x.mean(-1, keepdim=True)
        return (x - mean) * torch.rsqrt(((x * x).mean(-1, keepdim=True) - mean * mean).abs() + 1e-3)

    return around(standardise)


@case(BF16, suspect="rounding")
def distances_cancel_in_a_product():
    def closeness(self, x):
        x, centres = x.float() + 12, self.centres + 12
        squares = (x * x).sum(1, keepdim=True) - 2 * x @ centres.T + (centres * centres).sum(1)
        return 8 * (-squares / 2).softmax(1)

    return around(closeness, gain=2, centres=nn.Parameter(0.4 * torch.randn(32, 32)))


@case(BF16, suspect="rounding")
def a_wrong_code_is_chosen_by_cancelled_distances():
    def quantise(self, x):
        x, codes = x.float() + 20, self.codes.weight + 20
        squares = (x * x).sum(1, keepdim=True) - 2 * x @ codes.T + (codes * codes).sum(1)
        return x - 20 + (codes[squares.argmin(1)] - x).detach()

    return around(quantise, gain=4, codes=nn.Embedding(64, 32))


@case(BF16, suspect="rounding")
def indices_pass_through_half():
    def look_up(self, x):
        return x + self.table((torch.arange(48) * 37 + 300).to(x.dtype).long())

    return around(look_up, table=nn.Embedding(2100, 32))


@case(BF16, suspect="rounding")
def small_steps_are_lost_in_a_sum():
    def integrate(_, x):
        state = torch.full_like(x, 4.0)
        for _ in range(40):
            state = state + 0.02 * x.tanh()
        return 4 * (state - 4)

    return around(integrate, gain=2)


@case(BF16, {"front.0": "rounding"})
def a_layer_rounds_inputs_that_lie_far_from_zero():
    front = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU())
    return classifying(chain(front=front, back=mlp(32, 4)), 200 + torch.randn(48, 16))


@case(BF16, suspect="rounding")
def the_fault_is_in_a_container_beside_its_layers():
    def shifted(self, x):
        return self.last((self.first(x) + 300) - 300)

    return around(shifted, gain=8, first=nn.Linear(32, 32), last=nn.Linear(32, 32))


@case(BF16, suspect="rounding")
def an_epsilon_follows_the_dtype():
    def normalise(self, x):
        x = 0.1 * self.layer(x)
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + torch.finfo(x.dtype).eps)

    return around(normalise, layer=nn.Linear(32, 32))


@case(FP16, suspect="rounding underflow")
def a_saturated_sigmoid_meets_a_logarithm():
    return around(lambda _, x: -(1 - x.sigmoid()).log() * 0.3, gain=13)


# Errors


@case(FP16, suspect="dtype_error")
def half_is_added_into_an_fp32_table():
    return around(lambda _, x: torch.zeros(48, 32).index_add(0, torch.arange(48) // 2, x))


@case(FP16, suspect="dtype_error")
def a_fill_value_does_not_fit():
    return around(lambda _, x: x.masked_fill(torch.arange(32) > 20, -1e9).softmax(-1))


@case(BF16, suspect="dtype_error")
def bce_is_banned():
    def error(_, x):
        return F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x), reduction="none")

    return around(error)


@case(BF16, suspect="dtype_error")
def numpy_has_no_bf16():
    return around(lambda _, x: x / float(x.detach().cpu().numpy().std()))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


@case(FP16, suspect="dtype_error")
def a_custom_backward_mixes_dtypes():
    weight = nn.Parameter(torch.randn(32, 32) / 6)
    return around(lambda self, x: _Product.apply(x, self.weight), weight=weight)


# Lost gradients


@case(FP16, suspect="lost_gradient")
def a_cast_goes_through_data():
    def scaled(self, x):
        return x * (self.factor if x.dtype == self.factor.dtype else self.factor.data.to(x.dtype))

    return around(scaled, factor=nn.Parameter(torch.ones(32)))


@case(BF16, suspect="lost_gradient")
def a_conversion_cuts_the_graph():
    return around(lambda _, x: x if x.dtype == torch.float32 else x.detach().float())


# Several, and outside any module


@case(FP16, first="overflow", second="dtype_error", third="nan_gradient")
def three_independent_faults():
    return classifying(
        chain(
            a=mlp(16, 32, 600),
            first=Apply(rms_norm),
            b=mlp(32, 32),
            second=Apply(lambda _, x: torch.lerp(x, torch.ones(48, 32), 0.1)),
            c=mlp(32, 32),
            third=Apply(robust_steps),
            d=mlp(32, 4),
        )
    )


@case(FP16, {None: "overflow"})
def the_fault_is_in_loss_fn():
    x = torch.randn(48, 16)

    def loss_fn(model):
        error = 2000 * model(x)
        return (error * error).mean() / 1e5

    return mlp(16, 4), loss_fn


@case(FP16, {None: "overflow", "suspect": "nan_gradient"})
def a_product_in_loss_fn_and_a_fault_in_the_model():
    model, x = a_root_of_zero()[0], torch.randn(48, 16)

    def loss_fn(model):
        features = 1000 * model(x)
        return (features.T @ features / 1e6).square().mean()

    return model, loss_fn


# Healthy


@case(FP16)
def masks_of_minus_infinity_and_of_the_lowest_number():
    future = torch.ones(48, 32).triu(1).bool()

    def masked(_, x):
        lowest = x.masked_fill(future, torch.finfo(x.dtype).min).softmax(-1)
        return 8 * (lowest + x.masked_fill(future, -math.inf).softmax(-1))

    return around(masked)


@case(FP16)
def an_overflow_that_saturates_anyway():
    return around(lambda _, x: x + (1e5 * (x.abs() + 0.5)).tanh())


@case(BF16)
def a_router_with_near_ties():
    def route(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        outputs = torch.zeros(48, 32)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            outputs = outputs.index_add(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return outputs

    gate = nn.Linear(32, 4)
    gate.weight.data[1:] = gate.weight.data[0] + 1e-3 * torch.randn(3, 32)
    gate.bias.data.fill_(1)
    return around(route, gate=gate, experts=nn.ModuleList(mlp(32, 32) for _ in range(4)))


@case(BF16)
def hard_negatives_with_near_ties():
    def hardest(_, x):
        scores = 4 + 0.02 * x[:, 0]
        return x[scores.argsort()[:24].repeat(2)]

    return around(hardest)


@case(BF16)
def draws_of_every_kind():
    def noisy(_, x):
        kept = (0.7 + torch.rand(48, 1, dtype=x.dtype)).floor_()
        gumbel = F.gumbel_softmax(x, hard=True) + F.dropout(x, 0.3)
        return (x + torch.randn_like(x) + gumbel) * kept * torch.empty_like(x).bernoulli_(0.8)

    return around(noisy)


@case(BF16)
def true_gradients_of_zero():
    suspect = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32, affine=False))
    shifted = Apply(
        lambda self, x: 8 * (x + self.shift).softmax(-1), shift=nn.Parameter(torch.ones(1))
    )
    return classifying(chain(front=mlp(16, 32), suspect=suspect, shifted=shifted, back=mlp(32, 4)))


@case(BF16)
def a_deep_narrow_network_amplifies_all_rounding():
    blocks = [x for _ in range(24) for x in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU())]
    return classifying(chain(blocks=nn.Sequential(*blocks), back=nn.Linear(16, 4)))


@case(BF16)
def a_tiny_gate_with_few_units():
    gate = nn.Sequential(nn.Linear(32, 2), nn.ReLU(), nn.Linear(2, 32), nn.Hardsigmoid())
    return around(lambda self, x: x * self.gate(x.mean(0)), gate=gate)


@case(BF16)
def a_quantiser_with_a_straight_through_gradient():
    return around(lambda _, x: x + ((8 * x).round() / 8 - x).detach())


@case(BF16)
def a_loss_that_cancels_to_nearly_zero():
    real, fake = torch.randn(2, 48, 16)
    return mlp(16, 1), lambda model: {"gap": model(real).mean() - model(fake).mean()}


@case(BF16)
def a_penalty_on_the_gradient():
    x = torch.randn(48, 16)

    def loss_fn(model):
        probe = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(probe).sum(), probe, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    return mlp(16, 1), loss_fn


@case(BF16)
def an_l1_loss_on_a_nearly_perfect_fit():
    model, x = mlp(16, 16), torch.randn(48, 16)
    target = model(x).detach() + 0.01 * torch.randn(48, 16)
    return model, lambda model: F.l1_loss(model(x), target)


@case(FP16)
def a_tiny_loss_needs_a_higher_scale():
    model, loss_fn = classifying(mlp(16, 4))
    return model, lambda model: 1e-10 * loss_fn(model)


@case(FP16)
def a_huge_loss_needs_a_lower_scale():
    model, loss_fn = classifying(mlp(16, 4))
    return model, lambda model: 1e7 * loss_fn(model)


@case(FP16)
def the_model_guards_its_own_norm():
    def guarded(self, x):
        with torch.autocast("cuda", enabled=False):
            return rms_norm(self, x.float())

    return around(guarded, gain=600)


@case(BF16)
def recurrence_and_attention():
    def mixed(self, x):
        x = self.lstm(x.view(6, 8, 32))[0]
        return self.layer(x).flatten(0, 1)

    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    return around(mixed, lstm=nn.LSTM(32, 32, batch_first=True), layer=layer)


@case(FP16)
def only_the_input_is_optimised():
    picture, target = torch.randn(48, 16, requires_grad=True), torch.randn(48, 4)
    return mlp(16, 4).requires_grad_(False), lambda model: F.mse_loss(model(picture), target)
