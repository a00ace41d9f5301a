"""Train a network from Python, without a bundle or a run folder, on MONAI's engines."""

import copy
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents, SupervisedEvaluator, SupervisedTrainer
from monai.networks import eval_mode
from torch.nn.parallel import DistributedDataParallel

from bundle_trainer.compat.monai import own_step
from bundle_trainer.compat.torch import leaves_of
from bundle_trainer.components.callbacks import Callbacks
from bundle_trainer.components.freezing import Freezer, select
from bundle_trainer.components.handler import PlainLoop
from bundle_trainer.components.parts import place
from bundle_trainer.components.steps import Choice, RouteBatch, RouteLoss, RouteOutputs
from bundle_trainer.components.updates import Updates, require_count
from bundle_trainer.errors import InputError


def require_batches(data: Any) -> None:
    if isinstance(data, Mapping | str) or not isinstance(data, Iterable):
        raise InputError(f"The data must be an iterable of batches, such as a list, not a {type(data).__name__}.")


def length_of(data: Any) -> int | None:
    require_batches(data)
    length = None
    with suppress(TypeError):  # A DataLoader of a stream has the method, but no length.
        length = len(data) if isinstance(data, Sized) else None
    if length == 0:
        raise InputError("The data is empty. Give at least one batch.")
    return length


def extent(data: Any, epochs: int | None, iterations: int | None, accumulate: int) -> tuple[int | None, int]:
    """Return the length of an epoch, where that is known, and the number of epochs."""
    for name, count in (("epochs", epochs), ("iterations", iterations)):
        if count is not None:
            require_count(name, count)
    length = length_of(data)
    if length is not None:
        return length, epochs or math.ceil((iterations or length) / length)
    if iterations and not epochs:
        return iterations, 1
    if accumulate > 1:
        raise InputError("`accumulate` must know where the data ends. Give a list, or `iterations` alone.")
    if isinstance(data, Iterator) and (epochs or 1) > 1:
        raise InputError("The data can be read only once. For several epochs, give a list or a DataLoader.")
    return None, epochs or 1


@dataclass(frozen=True)
class BatchLosses:
    """Each batch's loss, and its number of items."""

    losses: list[float]
    sizes: list[int]

    @property
    def mean(self) -> float:
        return sum(loss * size for loss, size in zip(self.losses, self.sizes, strict=True)) / sum(self.sizes)


def record_losses(evaluator: Engine, loss_function: torch.nn.Module) -> None:
    def note(engine: Engine) -> None:
        output, noted = engine.state.output, engine.state.batch_losses
        with torch.no_grad(), torch.autocast("cuda", enabled=engine.amp):
            output["loss"] = loss_function(output["pred"], output["label"]).mean()
        noted.losses.append(float(output["loss"]))
        noted.sizes.append(_size(output["image"]))

    def finish(engine: Engine) -> None:
        if not engine.state.batch_losses.losses:
            raise InputError("The data gave no batch. If it is a generator, it may have been read before.")
        engine.state.metrics["loss"] = engine.state.batch_losses.mean

    evaluator.on(Events.STARTED)(lambda engine: setattr(engine.state, "batch_losses", BatchLosses([], [])))
    evaluator.add_event_handler(IterationEvents.FORWARD_COMPLETED, note)
    evaluator.add_event_handler(Events.EPOCH_COMPLETED, finish)


def _size(inputs: Any) -> int:
    """Count the items of a batch by its first tensor."""
    return next((len(each) for each in leaves_of(inputs) if getattr(each, "ndim", 0)), 1)


class Trainer(PlainLoop):
    """A network with its loss and optimizer. It is also what its callbacks see.

    One lock guards the network for a step, a hook or a batch of inference, and never while data is awaited.
    """

    def __init__(
        self,
        network: torch.nn.Module,
        loss: Callable[..., torch.Tensor] | Sequence[Callable[..., torch.Tensor]],
        optimizer: torch.optim.Optimizer | None = None,
        *,
        lr: float | None = None,
        inputs: Choice | None = None,
        outputs: Choice | None = None,
        truth: Choice | None = None,
        substeps: int = 1,
        accumulate: int = 1,
        callbacks: Iterable[Any] = (),
        inferer: Callable[..., Any] | None = None,
        device: torch.device | str | None = None,
        amp: bool = False,
    ) -> None:
        if not isinstance(network, torch.nn.Module) or not list(network.parameters()):
            raise InputError(f"The network must be a torch.nn.Module with parameters, not {network!r:.80}.")
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError("The optimizer must be a built one, such as SGD(network.parameters(), lr=0.1).")
        if optimizer is not None and lr is not None:
            raise InputError("`lr` is for the default optimizer, and a given one stays as it is. Drop one of them.")
        require_count("accumulate", accumulate)
        self._updates, self._accumulate, self._amp = Updates(substeps), accumulate, amp
        if min(substeps, accumulate) > 1:
            raise InputError("`substeps` and `accumulate` are opposites. Drop one.")
        device = next((network if device is None else network.to(device)).parameters()).device
        rank, size = place()
        super().__init__(
            network=network,
            device=device,
            callbacks=Callbacks(callbacks, rank),
            optimizer=optimizer or torch.optim.Adam(network.parameters(), 1e-3 if lr is None else lr),
            rank=rank,
            world_size=size,
        )
        self.loss_function = RouteLoss(loss).to(device)
        self._route, self._outputs = RouteBatch(inputs, truth), RouteOutputs(outputs)
        self._inferer = RouteOutputs(outputs, inferer)
        self._lock, self._fitting = threading.RLock(), threading.Lock()
        self._epochs_before = self._iterations_before = 0
        self._freezer = Freezer()

    @property
    def epoch(self) -> int:
        return self._epochs_before + super().epoch

    @property
    def iteration(self) -> int:
        return self._iterations_before + super().iteration

    def fire(self, hook: str) -> None:
        if self.callbacks.calls[hook]:
            with self._lock:
                super().fire(hook)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with self._lock, super().evaluating():
            yield

    def fit(
        self,
        data: Iterable[Any],
        *,
        epochs: int | None = None,
        iterations: int | None = None,
        validation: Iterable[Any] | None = None,
        handlers: Sequence[Any] | None = None,
    ) -> list[float]:
        """Train on for `epochs` or `iterations`, whichever ends first, and return each batch's loss."""
        length, epochs = extent(data, epochs, iterations, self._accumulate)
        if isinstance(validation, Iterator):
            raise InputError("The validation data can be read only once. Give a list or a DataLoader.")
        if not any(each.requires_grad for each in self.network.parameters()):
            raise InputError("The whole network is frozen, which leaves nothing to train. Call unfreeze() first.")
        if not self._fitting.acquire(blocking=False):
            raise InputError("This trainer is training already. Wait for fit() to return.")
        with ExitStack() as stack:
            stack.callback(self._fitting.release)
            stack.callback(self._put_engine_away)
            self.trainer = engine = SupervisedTrainer(
                self.device,
                epochs,
                data,
                self._shared_network(),
                self.optimizer,
                self.loss_function,
                epoch_length=length,
                prepare_batch=self._route,
                iteration_update=self._step,
                inferer=self._outputs,
                train_handlers=handlers,
                amp=self._amp and self.device.type == "cuda",
                decollate=False,
                optim_set_to_none=True,  # An optimizer goes on moving a frozen parameter whose gradient is zero.
                accumulation_steps=self._accumulate,
            )
            if iterations:
                engine.add_event_handler(Events.ITERATION_STARTED(once=iterations), lambda: self.stop("iterations"))
            self._validation, self.scores = validation, {}
            engine.add_event_handler(Events.STARTED, lambda: self.begin(stack))
            engine.run()
            if not engine.state.iteration:
                raise InputError("The data gave no batch. If it is a generator, it may have been read before.")
        return self.losses

    def _shared_network(self) -> torch.nn.Module:
        if self.world_size == 1:
            return self.network
        with self._lock, ExitStack() as stack:
            # DDP would never exchange the gradient of a parameter that is frozen now and thawed later.
            for parameter in self.network.parameters():
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(parameter.is_floating_point())
            return DistributedDataParallel(self.network, find_unused_parameters=True)

    def _step(self, engine: Engine, batch: Any) -> Any:
        with self._lock:
            return self._updates(engine, batch)

    def _end_epoch(self) -> None:
        if self._validation is not None:
            loss = self.evaluate(self._validation).mean
            with self.evaluating():
                self.validated({"val_loss": loss})
        super()._end_epoch()

    def _put_engine_away(self) -> None:
        with self._lock:
            self._epochs_before, self._iterations_before, self.trainer = self.epoch, self.iteration, None

    def make_evaluator(self, data: Iterable[Any], **options: Any) -> SupervisedEvaluator:
        """Return MONAI's evaluator for the same network, routes and loss. `options` are its further arguments.

        A run leaves `BatchLosses` in its `state.batch_losses`, and their mean in `state.metrics["loss"]`.
        """

        def step(engine: Engine, batch: Any) -> Any:
            with self.evaluating():
                return own_step(engine)(engine, batch)

        defaults = {"inferer": self._inferer, "amp": self._amp and self.device.type == "cuda", "decollate": False}
        evaluator = SupervisedEvaluator(
            self.device,
            data,
            self.network,
            epoch_length=length_of(data),
            prepare_batch=self._route,
            iteration_update=step,
            **defaults | options,
        )
        record_losses(evaluator, self.loss_function)
        evaluator.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._after_forward)
        return evaluator

    def evaluate(self, data: Iterable[Any]) -> BatchLosses:
        (evaluator := self.make_evaluator(data)).run()
        return evaluator.state.batch_losses

    def infer(self, data: Iterable[Any]) -> list[Any]:
        """Return the chosen outputs for each batch. A batch needs only its inputs."""
        return list(self.infer_each(data))

    def infer_each(self, data: Iterable[Any]) -> Iterator[Any]:
        require_batches(data)
        for batch in data:
            first, *others = self._route.inputs_of(batch, device=self.device)
            amp = torch.autocast("cuda", enabled=self._amp and self.device.type == "cuda")
            with self.evaluating(), eval_mode(self.network), amp:
                self.predicted(batch, prediction := self._inferer(first, self.network, *others))
            yield prediction  # Outside the block, or the caller would hold the lock and run without gradients.

    def freeze(self, *patterns: str) -> None:
        """Hold the layers that the patterns name still, or all of them, with their normalisation statistics."""
        parameters, layers = select(self.network, patterns or ["*"], "The pattern")
        with self._lock:
            self._freezer.freeze(parameters, layers)

    def unfreeze(self, *patterns: str) -> None:
        parameters, layers = select(self.network, patterns or ["*"], "The pattern")
        with self._lock:
            self._freezer.thaw(parameters, layers)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of all that another trainer needs to go on from here."""
        with self._lock:
            if self._evaluating:
                raise InputError("The network may hold other weights just now. Take its state in on_epoch_end.")
            return copy.deepcopy(
                {
                    "epoch": self.epoch,
                    "iteration": self.iteration,
                    "network": self.network.state_dict(),
                    "optimizer": self.optimizer.state_dict(),
                    "callbacks": {name: each.state_dict() for name, each in self.callbacks.stateful().items()},
                }
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # The optimizer and the callbacks would keep the caller's tensors, and change them.
        state = copy.deepcopy(state)
        with self._lock:
            self._epochs_before, self._iterations_before = state["epoch"], state["iteration"]
            self.network.load_state_dict(state["network"])
            self.optimizer.load_state_dict(state["optimizer"])
            self.callbacks.restore(state["callbacks"])
