"""The optimizer: placing blocks and stepping them."""

import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from shoestring import Error, NonFinite, Unsupported
from shoestring._arguments import size
from shoestring.torch._saved import check_label, labelled
from shoestring.torch._shampoo.agreement import first_difference, sketch_of
from shoestring.torch._shampoo.batch import Batch
from shoestring.torch._shampoo.collecting import Collector, host_call
from shoestring.torch._shampoo.exchange import Exchange
from shoestring.torch._shampoo.loading import is_stripped, load, saved_cut
from shoestring.torch._shampoo.rounding import add_and_give_rest
from shoestring.torch._shampoo.settings import Settings
from shoestring.torch._shampoo.sharing import Sharing
from shoestring.torch._shampoo.views import show, take_back, views_of
from shoestring.torch._sync.gloo import GlooChannel

_LARGEST_NORM = 1e15  # of a block's gradient; its square must add up in float32
_STATE_REMOVED = (
    "tensors have been removed from the optimizer's `state`, or reshaped; load a state dict, or "
    "make a new optimizer to start afresh"
)
_NOT_REPLICAS = (
    "Shampoo steps each block on one rank alone, so all ranks of its group must hold the same "
    "weights and gradients: wrap the model in DDP, and step outside no_sync. Where each rank takes "
    "steps of its own, as under DiLoCo or local SGD, pass "
    "group=torch.distributed.new_subgroups(1)[0]"
)


class Shampoo(torch.optim.Optimizer):
    """The optimizers Shampoo and SOAP, with their state shared among ranks and within a budget.

    Each parameter is cut into blocks. For a block's axes, the optimizer keeps factors: each a
    running sum of products of the gradient along one axis. From the factors it computes the
    preconditioners, which turn the gradient into a step.

    Under `torch.distributed`, each block's state lives on one rank alone. Make the optimizer on
    every rank, after `init_process_group`. The ranks must hold the same weights and the same
    averaged gradients, as they do under DDP, and each step checks that.

    Args:
        params: Parameters or parameter groups. A group may set any argument from `lr` to
            `bias_correction`.
        lr: The learning rate. With the default grafting, AdamW's rate is a good start.
        betas: The first is the decay of the running mean of gradients. The second is the decay of
            the factors. If it is 1, the factors are plain sums that never decay.
        method: "shampoo", or for SOAP "soap_eigh" or "soap_qr". The last refreshes its
            preconditioners by one QR iteration, in place of an eigendecomposition.
        frequency: Preconditioners are refreshed at step `start`, and at later multiples of this.
        start: The step of the first refresh. The default is `frequency`.
        grafting: Another method that sets the length of each block's step: "adam", "rmsprop",
            "adagrad", "sgd" or None. Before `start`, that method's own step is taken.
        graft_beta2: The decay of the mean square that "adam" and "rmsprop" keep.
        graft_eps: What the grafting method adds to the root of its mean square.
        eps: It is added to the factors, and in SOAP to the denominator.
        relative_eps: A floor on the eigenvalues of Shampoo's factors, as a share of the largest.
            Keep either this or grafting on.
        beta3: What gets preconditioned is this share of the running mean, and for the rest the new
            gradient. The default is `betas[0]`.
        weight_decay: The strength of weight decay.
        decay: "decoupled" for weight decay as in AdamW, or "l2" to add it to the gradient.
        momentum: Momentum on the final direction, after preconditioning and grafting.
        dampening: The dampening of that momentum.
        nesterov: Whether that momentum is Nesterov's.
        bias_correction: Whether to correct the mean and the factors for starting at zero.
        block_limit: The longest axis that a block may have.
        min_axes: As for `shoestring.placement.merge_axes`.
        even: As for `shoestring.placement.cut`.
        all_sides: Whether every axis of a block has a factor, as in Meta's implementation. By
            default, one that is over twice the product of the others has none.
        budget: The most state that one rank may hold, in bytes or like "2GB". To fit it, blocks get
            smaller, then lose a side, and then keep their arrays in bfloat16.
        ratio: If given, updates travel as packets of their bytes divided by this, with error
            feedback.
        group: The process group that shares the blocks. The default is all ranks. Under DiLoCo or
            local SGD, give a group of one: `torch.distributed.new_subgroups(1)[0]`.

    Attributes:
        placement: The `shoestring.placement.Placement` of the parameters that the optimizer was
            made with, without the frozen ones.

    Raises:
        BudgetTooSmall: No way to cut the blocks fits. Its `minimum` is the least budget that works.
        Unsupported: A parameter is not a real float, is on another device, or is sharded by FSDP.

    Examples:
        >>> import shoestring.torch, torch
        >>> model, head = torch.nn.Linear(60, 30), torch.nn.Linear(30, 2)
        >>> optimizer = shoestring.torch.Shampoo(model.parameters(), lr=3e-3, budget="100kB")
        >>> optimizer.placement.largest.state <= 100_000
        True
        >>> optimizer.add_param_group({"params": head.parameters(), "lr": 1e-2})
        >>> head(model(torch.ones(8, 60))).sum().backward()
        >>> optimizer.step()
        >>> optimizer.bytes_sent  # since there is no other rank
        0
        >>> optimizer.load_state_dict(optimizer.state_dict())
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        *,
        method: str = "shampoo",
        frequency: int = 10,
        start: int | None = None,
        grafting: str | None = "adam",
        graft_beta2: float = 0.99,
        graft_eps: float = 1e-8,
        eps: float = 1e-12,
        relative_eps: float = 1e-6,
        beta3: float | None = None,
        weight_decay: float = 0.0,
        decay: str = "decoupled",
        momentum: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
        bias_correction: bool = True,
        block_limit: int = 1024,
        min_axes: int = 2,
        even: bool = True,
        all_sides: bool = False,
        budget: int | str | None = None,
        ratio: float | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        given = locals()
        defaults = {name: given[name] for name in ("betas", *Settings._fields) if name in given}
        super().__init__(params, defaults)
        self._exchange = exchange = Exchange(group, ratio)
        if not self._parameters():
            raise Error("the parameter groups are all empty")
        is_double = any(parameter.dtype == torch.float64 for parameter in self._parameters())
        cut = {
            "limit": block_limit,
            "min_axes": min_axes,
            "even": even,
            "all_sides": bool(all_sides),
        }
        cut["dtype"] = torch.float64 if is_double else torch.float32
        nbytes = None if budget is None else size("budget", budget)
        self._sharing = Sharing(cut, nbytes, exchange.rank, exchange.ranks)
        self._collector: Collector | None = None
        self._stepping = threading.Lock()
        self._place([parameter for parameter in self._parameters() if not _is_frozen(parameter)])
        self.placement = self._sharing.placements[0]

    @property
    def bytes_sent(self) -> int:
        """The bytes of this rank's updates in the last step. Each other rank receives that many."""
        return self._exchange.bytes_sent

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, and places their blocks in what is left of the budget.

        Call it on every rank.

        Args:
            param_group: A dict with "params", and any settings of the group's own.

        Raises:
            BudgetTooSmall: The new blocks do not fit. The group has not been added.
        """
        super().add_param_group(param_group)
        try:
            Settings.of(param_group)
            param_group.update(step=0, waited=[0] * len(param_group["params"]))
            if hasattr(self, "placement"):
                self._place([p for p in param_group["params"] if not _is_frozen(p)])
        except BaseException:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step. A parameter with no gradient is left out.

        Args:
            closure: A function that computes the loss and the gradients, as for any optimizer.

        Returns:
            What `closure` returned, or None if there is none.

        Raises:
            NonFinite: A gradient is not finite. Every rank raises it, and nothing has changed. With
                `ratio`, it is also raised if an update is not finite. The weights are then
                unchanged, but the state has taken the step.
            Error: The ranks differ in weights or gradients. Every rank raises it, and nothing has
                changed.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad(), torch.autocast(self._parameters()[0].device.type, enabled=False):
            self._step([Settings.of(group) for group in self.param_groups])
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Collects the state of this rank's blocks. Each rank saves its own.

        Accelerate, Trainer and Lightning save only the first rank's dict. When they call this, that
        rank collects the blocks of all.

        Returns:
            A dict for `torch.save` or torch.distributed.checkpoint.
        """
        if not take_back(self.state, self._sharing.own):
            raise Error(_STATE_REMOVED)
        saved, frozen = super().state_dict(), self._frozen()
        # torch.distributed.checkpoint wants a key for each parameter that is trained.
        trained = {*range(len(self._parameters()))} - {*frozen}
        saved["state"] = {index: {} for index in sorted(trained)} | saved["state"]
        self._serve_under_a_host()
        if self._collector and self._collector.is_saver and host_call() not in (None, "__init__"):
            for theirs in self._collector.collect():
                for index, blocks in theirs.items():
                    saved["state"][index] = saved["state"].get(index, {}) | blocks
        cut = {name: self._sharing.cut[name] for name in ("all_sides", "width", "is_compact")}
        return labelled(
            "Shampoo", 2, **saved, block_limit=self.placement.limit, frozen=frozen, **cut
        )

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Restores the state, and the groups' settings.

        Args:
            state_dict: What `state_dict` returned on this rank. Or a list of what it returned on
                all the ranks of a run, which may have had another number of them.

        Raises:
            Error: The state does not fit this optimizer's parameters, block limit or features.
                Nothing has changed.
            BudgetTooSmall: The saved blocks have other sides, and with those do not fit the budget.
        """
        shards = state_dict if isinstance(state_dict, Sequence) and state_dict else [state_dict]
        prepared = [self._prepared(shard) for shard in shards]
        sharing, cut = self._sharing, saved_cut(prepared[0])
        # A limit that the user has given stays. One that a budget has chosen follows the saved run.
        followed = cut.keys() - ({"limit"} if sharing.budget is None else set())
        if any(cut[name] != sharing.cut[name] for name in followed):
            sharing = sharing.recut(**cut)
        with self._stepping:
            load(prepared, self.param_groups, self._frozen(), views_of(sharing.own))
            if sharing is not self._sharing:
                vars(self._sharing).update(vars(sharing))  # A collector's thread holds this one.
                self.placement = sharing.placements[0]
                self.state.clear()
        show(self.state, sharing.own)
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        take_back(self.state, self._sharing.own)
        kept = {name: getattr(self, name) for name in ("_sharing", "_exchange", "placement")}
        return {**super().__getstate__(), **kept, "state": defaultdict(dict)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Makes the views anew, since `pickle` would turn them into copies."""
        super().__setstate__(state)
        self._collector, self._stepping = None, threading.Lock()
        show(self.state, self._sharing.own)

    def _prepared(self, shard: Any) -> dict[str, Any]:
        if is_stripped(shard):
            cut = {name: self._sharing.cut[name] for name in ("all_sides", "width", "is_compact")}
            shard = labelled(
                "Shampoo",
                2,
                **shard,
                **cut,
                block_limit=self.placement.limit,
                frozen=self._frozen(),
            )
        check_label("Shampoo", shard, newest=2)
        prepared = dict(shard)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            prepared = hook(self, prepared) or prepared
        return prepared

    def _serve_under_a_host(self) -> None:
        channel = self._exchange.channel
        if self._collector or not isinstance(channel, GlooChannel) or channel.ranks == 1:
            return
        if host_call():
            read = partial(_blocks_by_index, self._sharing, self.param_groups)
            self._collector = Collector(self, channel, read, self._stepping)

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _frozen(self) -> list[int]:
        return [
            i
            for i, parameter in enumerate(self._parameters())
            if parameter not in self._sharing.arrays
        ]

    def _arrays(self, settings: Settings, parameter: torch.Tensor) -> list[str]:
        """A residual holds what a packet has lacked, and what 16-bit weights have rounded away."""
        has_residual = self._exchange.ratio is not None or parameter.itemsize == 2
        return settings.arrays + ["residual"] * has_residual

    def _place(self, parameters: list[torch.Tensor]) -> None:
        """If it raises, nothing has changed."""
        group_of = {p: i for i, group in enumerate(self.param_groups) for p in group["params"]}
        settings = [Settings.of(group) for group in self.param_groups]
        needs = {p: (group_of[p], self._arrays(settings[group_of[p]], p)) for p in parameters}
        device = self._parameters()[0].device
        for index, parameter in enumerate(self._parameters()):
            if parameter in needs and not (
                parameter.is_floating_point() and parameter.device == device
            ):
                raise Unsupported(f"parameter {index} must be a real float, on {device}")
            if parameter in needs and hasattr(parameter, "device_mesh"):
                raise Unsupported(f"parameter {index} is a DTensor; Shampoo needs whole parameters")
        found = self._sharing.propose(needs)
        self._exchange.check_same("their parameters or blocks", (found, self._exchange.ratio))
        show(self.state, self._sharing.add(needs, found))

    def _place_thawed(self) -> None:
        if frozen := self._frozen():
            parameters = self._parameters()
            thawed = [i for i in frozen if parameters[i].grad is not None]
            self._exchange.check_same("which parameters have a gradient", thawed)
            if thawed:
                self._place([parameters[i] for i in thawed])

    def _check_room(self, settings: list[Settings]) -> None:
        for batch in () if self._sharing.budget is None else self._sharing.batches:
            if more := {*settings[batch.group].arrays} - {
                *self._sharing.arrays[batch.tiles[0].parameter]
            }:
                raise Error(
                    f"the settings of group {batch.group} now need the state {min(more)!r}, which "
                    "the budget has no room for; make the optimizer with it in use"
                )

    def _step(self, settings: list[Settings]) -> None:
        if any(p.grad is not None and p.grad.is_sparse for p in self._parameters()):
            raise Unsupported("Shampoo takes no sparse gradients; give embeddings sparse=False")
        self._check_room(settings)
        self._place_thawed()
        # Both give the tensor itself, unless it is in another layout such as channels-last.
        weights_of = cache(lambda parameter: parameter.contiguous())
        gradient_of = cache(lambda parameter: parameter.grad.contiguous())
        batches = [batch for batch in self._sharing.batches if batch.active()]
        rank = self._exchange.rank
        own = {b: b.gather(gradient_of, b.active()) for b in batches if b.owner == rank}
        self._check_on_all_ranks(own, take_back(self.state, self._sharing.own))

        self._serve_under_a_host()
        with self._stepping:
            self._advance(settings, batches, own, weights_of)

    def _advance(
        self,
        settings: list[Settings],
        batches: list[Batch],
        own: dict[Batch, torch.Tensor],
        weights_of: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        """Takes the step. `own` has the gradients of this rank's batches."""
        steps = {p: step for group in self.param_groups for p, step in _count_step(group).items()}
        for batch, gradient in own.items():
            if batch.allocate(self._arrays(settings[batch.group], batch.tiles[0].parameter)):
                show(self.state, [batch])
            own[batch] = batch.step(gradient, weights_of, settings[batch.group], steps)
        for batch, updates in self._exchange.spread(batches, own):
            for place, update in zip(batch.active(), updates, strict=True):
                tile = batch.tiles[place]
                weights = tile.of(weights_of(tile.parameter))
                if "residual" in batch.state and weights.itemsize == 2:
                    rest = add_and_give_rest(weights, update).add_(batch.state["residual"][place])
                    batch.store("residual", place, rest)
                else:
                    weights.add_(update)
        for parameter in self._parameters():
            if parameter.grad is not None and not parameter.is_contiguous():
                parameter.copy_(weights_of(parameter))

    def _check_on_all_ranks(self, own: dict[Batch, torch.Tensor], has_state: bool) -> None:
        """Each rank tells the others of its own blocks and state, and sketches all its tensors."""
        parameters = self._parameters()
        norms = [gradient.flatten(1).norm(dim=1) for gradient in own.values()]
        tiles = (batch.tiles[place] for batch in own for place in batch.active())
        are_sound = (torch.cat(norms) <= _LARGEST_NORM).tolist() if own else []
        bad = {tile.parameter for tile, sound in zip(tiles, are_sound, strict=True) if not sound}
        first = next((i for i, p in enumerate(parameters) if p in bad), len(parameters))
        present = zlib.crc32(bytes(parameter.grad is None for parameter in parameters))
        stepped = [index for index, p in enumerate(parameters) if p.grad is not None]
        compared = [parameters[i].grad for i in stepped] + [parameters[i] for i in stepped]
        sketch = sketch_of(compared) if self._exchange.ranks > 1 else b""
        mine = f"{first} {present} {has_state:d}:".encode() + sketch
        heads, _, sketches = zip(
            *(r.partition(b":") for r in self._exchange.gather(mine)), strict=True
        )
        reports = [[*map(int, head.split())] for head in heads]
        if not all(report[2] for report in reports):
            raise Error(_STATE_REMOVED)
        if len({report[1] for report in reports}) > 1:
            raise Error(f"the ranks differ in which parameters have a gradient. {_NOT_REPLICAS}")
        if (first := min(report[0] for report in reports)) < len(parameters):
            raise NonFinite(
                f"the gradient of {self._name_of(first)} holds a NaN or an infinity, or is longer "
                f"than {_LARGEST_NORM:.0e}; this step has not been taken"
            )
        if found := first_difference(sketches, compared):
            is_weight, place = divmod(found[0], len(stepped))
            raise Error(
                f"ranks 0 and {found[1]} differ in the {'values' if is_weight else 'gradient'} of "
                f"{self._name_of(stepped[place])}; this step has not been taken. {_NOT_REPLICAS}"
            )

    def _name_of(self, index: int) -> str:
        names = [name for group in self.param_groups for name in group.get("param_names", ())]
        return f"parameter {names[index] if names else index!r}"


def _blocks_by_index(sharing: Sharing, groups: list[dict[str, Any]]) -> dict[int, Any]:
    index_of = {p: i for i, p in enumerate(p for group in groups for p in group["params"])}
    return {index_of[parameter]: blocks for parameter, blocks in views_of(sharing.own).items()}


def _count_step(group: dict[str, Any]) -> dict[torch.Tensor, int]:
    """Gives each parameter's step, which counts from its first gradient, as its averages do."""
    group["waited"] = [
        waited + (waited == group["step"] and parameter.grad is None)
        for parameter, waited in zip(group["params"], group["waited"], strict=True)
    ]
    group["step"] += 1
    steps = (group["step"] - waited for waited in group["waited"])
    return dict(zip(group["params"], steps, strict=True))


def _is_frozen(parameter: torch.Tensor) -> bool:
    """A plain tensor, such as a master weight, gets its gradients by hand."""
    return isinstance(parameter, torch.nn.Parameter) and not parameter.requires_grad
