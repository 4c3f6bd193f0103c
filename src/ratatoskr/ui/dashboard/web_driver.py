"""The Textual driver of a dashboard that `web` serves. `web` names it in $TEXTUAL_DRIVER."""

from typing import cast

from textual.drivers.web_driver import WebDriver
from textual.events import Resize
from textual.geometry import Size


class ServedDriver(WebDriver):
    def on_meta(self, packet_type: str, payload: dict[str, object]) -> None:
        """Send a page's size to the app by the same route as the size with which the process started.

        Textual sends it by a quicker one. If it arrived while the app was starting, the older size would then win.
        """
        if packet_type == "resize":
            self._size = cast(tuple[int, int], (payload["width"], payload["height"]))
            self.send_message(Resize(Size(*self._size), Size(*self._size)))
        else:
            super().on_meta(packet_type, payload)

    def stop_application_mode(self) -> None:
        """Wait for the thread that reads input, which Textual leaves running for up to a tenth of a second.

        It would hand a late key or mouse move to an event loop that has closed, and Python would warn that a coroutine
        was never awaited. After the picker, it would also take input that is meant for the dashboard.
        """
        super().stop_application_mode()
        if self._key_thread.is_alive():
            self._key_thread.join()
