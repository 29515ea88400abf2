"""The launches of a router."""

from ds4serve.devices.cuda.launches.launcher import Argument, Launcher, divide_up, instance, threads_for_row
from ds4serve.devices.cuda.launches.scratch import Scratch
from ds4serve.devices.ops.dense import Norm
from ds4serve.devices.ops.moe import Route

DOTS_CHUNK = 512  # inputs; see dots.cuh


class RouterLaunches:
    """One `Route` op: its dot products, and then the choice."""

    def __init__(self, launch: Launcher, scratch: Scratch, op: Route) -> None:
        self._launch, self._op, router, routing = launch, op, op.router, op.routing
        self._experts, self._width = router.weights.shape
        self._outputs, self._chunks = (
            self._experts + (router.shared_gate is not None),
            divide_up(self._width, DOTS_CHUNK),
        )
        self._sums = scratch.take(len(op.x), self._chunks, self._outputs)
        self._shape = (self._width, self._experts, self._outputs)
        results = (routing.experts, routing.weights, routing.shared_weight)
        views = (self._sums, router.logit_bias, router.bias, router.by_token, *results)
        self.choice_type = instance("Choose", *self._shape, routing.experts.shape[1], router.scoring.name)
        self.choice: Argument = (*views, op.rows, float(router.scale))  # the struct of `choose.cuh`

    def dots(self) -> None:
        router, rows = self._op.router, len(self._op.x)
        per_warp = 4 if rows == 1 else 2 if rows <= 8 else 4 if rows <= 16 else 8  # outputs; the fastest on an H200
        parts, at_once = divide_up(self._outputs, 8 * per_warp), 1 if rows == 1 else 4
        grid = (self._chunks, self._launch.row_blocks(rows, self._chunks * parts), parts)
        arguments = (self._op.x, router.weights, router.shared_gate, self._sums, rows)
        self._launch("route", instance("route_dots", *self._shape, per_warp, at_once), grid, 256, *arguments)

    def norm_and_dots(self, norm: Norm) -> None:
        """For one row, which `norm` gives."""
        router, threads = self._op.router, threads_for_row(self._width)
        kernel = instance("norm_and_dots", self._width, threads, self._experts, self._outputs)
        views = (norm.x, norm.norm.weight, norm.out, norm.exact, router.weights, router.shared_gate, self._sums)
        grid = (divide_up(self._outputs * self._chunks, threads // 32),)
        self._launch("one_row", kernel, grid, threads, *views, float(norm.norm.epsilon))

    def choose(self) -> None:
        kernel, threads = instance("route_choose", self.choice_type), 32 * divide_up(self._experts, 32)
        self._launch("route", kernel, (len(self._op.x),), threads, self.choice)
