"""Either end of the socket between the scheduler and a front end."""

import asyncio
import itertools
import logging
import pickle
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from inferlane.core.documents import TOO_DEEP
from inferlane.core.errors import Code, InferenceError, StartupError, invalid
from inferlane.core.redaction import public
from inferlane.core.window import Window
from inferlane.ipc.front_end_messages import Question, Taken, Withdraw
from inferlane.ipc.messages import Answer, Message, Release
from inferlane.server.pool.buffers import Payloads, Region, SharedMemory
from inferlane.server.pool.channel import Channel

_REPORT_BYTES = 1 << 20
MIN_WINDOW_BYTES = 2 * _REPORT_BYTES  # so that what is left unreported cannot keep a window closed
_GONE = pickle.dumps(InferenceError(Code.UNAVAILABLE, "the process has ended"))

_log = logging.getLogger("inferlane")


class Link:
    """Carries questions, answers and the bookkeeping of buffers, and passes on all other messages.

    `answer` takes a question's method and arguments. `window` holds the cost of the requests or
    responses that this end has sent and the other has not yet handled.
    """

    def __init__(
        self,
        sock: socket.socket,
        memory: SharedMemory | None,
        peer_region: Region | None,
        window: Window,
        answer: Callable[..., Awaitable[object]],
        on_end: Callable[[], None],
    ) -> None:
        self.channel = Channel(sock, self._handle, on_end)
        self.payloads = Payloads(self.channel, memory, peer_region)
        self.window = window
        self.handlers: dict[type, Callable[[Any], None]] = {
            Question: self._on_question,
            Answer: self._on_answer,
            Withdraw: self._on_withdraw,
            Taken: lambda message: self.window.drain(message.cost),
            Release: lambda message: self.payloads.release(message.token),
        }
        self._answer = answer
        self._question_ids = itertools.count(1)
        self._asked: dict[int, asyncio.Future[bytes]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}
        self._unreported = 0

    def tell(self, method: str, *arguments: object) -> asyncio.Future[bytes]:
        """Send a question at once. The future is done when it is answered or the link is closed."""
        return self._send_question(next(self._question_ids), method, arguments)

    async def ask(self, method: str, *arguments: object) -> Any:
        """The other end's result. Raises its InferenceError or StartupError."""
        question_id = next(self._question_ids)
        try:
            result = pickle.loads(await self._send_question(question_id, method, arguments))
        except asyncio.CancelledError:
            self._asked.pop(question_id, None)
            self.channel.send(Withdraw(question_id))
            raise
        if isinstance(result, Exception):
            raise result
        return result

    def take(self, cost: int) -> None:
        """Note that a request or a response has been handled."""
        self._unreported += cost
        if self._unreported >= _REPORT_BYTES:
            self.channel.send(Taken(self._unreported))
            self._unreported = 0

    def close(self) -> None:
        """Call this only once the other process is dead: it frees buffers lent to that process."""
        self.channel.close()
        self.payloads.close()
        for task in self._answering.values():
            task.cancel()
        for question_id in list(self._asked):
            self._on_answer(Answer(question_id, _GONE, None))

    def _send_question(
        self, question_id: int, method: str, arguments: tuple[object, ...]
    ) -> asyncio.Future[bytes]:
        try:
            self.channel.send(Question(question_id, method, pickle.dumps(arguments)))
        except RecursionError:
            raise invalid(TOO_DEEP) from None
        answer = self._asked[question_id] = asyncio.get_running_loop().create_future()
        if self.channel.closed:
            self._on_answer(Answer(question_id, _GONE, None))
        return answer

    def _handle(self, message: Message) -> None:
        self.handlers[type(message)](message)

    def _on_question(self, question: Question) -> None:
        question_id = question.question_id
        task = self._answering[question_id] = asyncio.create_task(self._reply_to(question))
        task.add_done_callback(lambda _: self._answering.pop(question_id))

    async def _reply_to(self, question: Question) -> None:
        try:
            arguments = pickle.loads(question.arguments)
            result = pickle.dumps(await self._answer(question.method, *arguments))
        except (InferenceError, StartupError) as error:
            result = pickle.dumps(error)
        except Exception as error:
            _log.exception("%s failed", question.method)
            result = pickle.dumps(InferenceError(Code.INTERNAL, public(error)))
        self.channel.send(Answer(question.question_id, result, None))

    def _on_answer(self, message: Answer) -> None:
        if (answer := self._asked.pop(message.question_id, None)) and not answer.done():
            answer.set_result(message.value)

    def _on_withdraw(self, message: Withdraw) -> None:
        if task := self._answering.get(message.question_id):
            task.cancel()
