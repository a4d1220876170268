"""The run-time context: where models run, the sessions that run them, and `to_jax`."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from graphwright import executors
from graphwright.analysis.program import Program
from graphwright.config.option_forms import names
from graphwright.executors import feeding
from graphwright.executors.interface import CancelledError, ExecutorSession
from graphwright.executors.setup import Device, Hosts, MemoryStats, Setup
from graphwright.formats import loading
from graphwright.ir import Array
from graphwright.support.errors import InputError

if TYPE_CHECKING:
    from graphwright.executors.xla.interop.interface import JaxFunction


class Runtime:
    """An executor, and how it uses the machine's devices. See docs/running.md."""

    def __init__(
        self,
        executor: str = "numpy",
        *,
        device: str = "cpu",
        cpu_devices: int = 1,
        threads: int | None = None,
        absent_device: str = "warn",
        log_placement: Callable[[str, str], None] | None = None,
        hosts: Hosts | None = None,
    ) -> None:
        self._setup = Setup(device, cpu_devices, threads, absent_device, log_placement, hosts=hosts)
        self._executor = executors.load(executor)

    def devices(self) -> list[Device]:
        """List the devices that the executor can use."""
        return self._executor.devices(self._setup)

    def load(
        self,
        source: Any,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        tags: Iterable[str] = (),
        initializers: Iterable[str] = (),
        signature: str | None = None,
    ) -> Session:
        """Open a session: restore the variables, and run the model's initializers and these."""
        model = loading.load(source).with_checkpoint(checkpoint)
        program = Program.of(model, names(tags, "tags"), names(initializers, "initializers"))
        return self._start(program, signature)

    def _require(self, program: Program, feeds: Iterable[str], fetches: Iterable[str]) -> None:
        self._executor.require_ops(program, feeds, fetches)

    def _start(self, program: Program, signature: str | None = None) -> Session:
        program.keys(signature)  # Refuses an unknown one before the work.
        feeding.check_names(program, program.initializers, "run")
        return Session(program, self._executor.start(program, self._setup), signature)


class Run:
    """A run in the background."""

    def __init__(self, future: futures.Future[list[Any]], cancelled: threading.Event) -> None:
        self._future, self._cancelled = future, cancelled

    def done(self) -> bool:
        """Whether the run has finished, failed or been cancelled."""
        return self._future.done()

    def cancel(self) -> None:
        """Stop the run. Updates of variables that it has made by then may stay."""
        self._cancelled.set()

    def result(self, timeout: float | None = None) -> list[Any]:
        """Wait for the fetches. Raises the run's error, `CancelledError` or `TimeoutError`."""
        return self._future.result(timeout)


class Session(AbstractContextManager["Session"]):
    """A loaded model. Its variables last from run to run."""

    def __init__(self, program: Program, session: ExecutorSession, signature: str | None) -> None:
        self._program, self._session = program, session
        resolve = functools.partial(feeding.tensor_names, program, signature=signature)
        self._tensor_names = functools.cache(resolve)
        self._background = futures.ThreadPoolExecutor(1, "graphwright")
        self._pending: set[threading.Event] = set()
        self._is_closed = False

    @property
    def executor(self) -> str:
        """The executor's name. For `auto` it is that of the chosen one, after the first run."""
        return self._session.executor.name

    def run(self, feeds: Mapping[str, Any], fetches: Iterable[str]) -> list[Any]:
        """Compute an array for each fetch, or None for `^node` and a node without outputs."""
        return self._session.run(*self._checked(feeds, fetches))

    def start(self, feeds: Mapping[str, Any], fetches: Iterable[str]) -> Run:
        """Queue a run in the background. Leave its feeds unchanged until it is done."""
        request, cancelled = self._checked(feeds, fetches), threading.Event()

        def work() -> list[Any]:
            try:
                if cancelled.is_set():
                    raise CancelledError
                return self._session.run(*request, cancelled)
            finally:
                self._pending.discard(cancelled)

        self._pending.add(cancelled)
        return Run(self._background.submit(work), cancelled)

    def _checked(
        self, feeds: Mapping[str, Any], fetches: Iterable[str]
    ) -> tuple[dict[str, Any], tuple[str, ...]]:
        if self._is_closed:
            raise InputError("the session is closed")
        fed, wanted = self._tensor_names(tuple(feeds), names(fetches, "fetches"))
        return feeding.converted(self._program, dict(zip(fed, feeds.values(), strict=True))), wanted

    def variables(self) -> dict[str, Array]:
        """Copy the initialized variables, by node name."""
        return self._session.variables()

    def memory(self) -> MemoryStats:
        """Report the current and the peak memory use, as the executor counts it."""
        return self._session.memory()

    def close(self) -> None:
        """Cancel the runs in progress, and release the session's memory."""
        self._is_closed = True
        for cancelled in list(self._pending):
            cancelled.set()
        self._background.shutdown()
        self._session.close()

    def __exit__(self, *_: object) -> None:
        self.close()


def to_jax(
    source: Any,
    feeds: Iterable[str] | None = None,
    fetches: Iterable[str] | None = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    tags: Iterable[str] = (),
    initializers: Iterable[str] = (),
    signature: str | None = None,
    ordered: bool = False,
    check_indices: bool = True,
    host: str | None = None,
    host_results: Mapping[str, Any] | None = None,
) -> JaxFunction:
    """Make a JAX function of a TensorFlow callable, a signature, or some fetches. See docs/jax.md.

    With `ordered`, prints and assertions keep their order. An op with no lowering runs on the
    executor `host`; `host_results` gives the `jax.ShapeDtypeStruct`s of such a node, by its name.
    Without `check_indices`, a bad index or divisor is not an error, as on TensorFlow's GPU.
    """
    if fetches is None and feeds is not None:
        raise InputError("give fetches too, or no feeds")
    is_live = fetches is None and (callable(source) or hasattr(source, "signatures"))
    host = host or ("tensorflow" if is_live else "numpy")
    for executor in ("xla", host, *(["tensorflow"] if is_live else [])):
        executors.require(executor)
    from graphwright.executors.xla.interop import models
    from graphwright.executors.xla.tracing import TraceOptions

    options = TraceOptions(
        check_indices, orders_effects=ordered, calls_back=True, host_results=host_results or {}
    )
    if is_live:
        from graphwright.executors.xla.interop.callables import OfCallable

        if checkpoint or tags or initializers:
            raise InputError("checkpoint, tags and initializers are for a model's file")
        return OfCallable(source, signature, options, host)
    model = loading.load(source).with_checkpoint(checkpoint)
    program = Program.of(model, names(tags, "tags"), names(initializers, "initializers"))
    if fetches is None:
        return models.OfSignature(program, signature, options, host)
    named = names(feeds or (), "feeds"), names(fetches, "fetches")
    return models.OfFetches(
        program, *feeding.tensor_names(program, *named, signature), options, host
    )
