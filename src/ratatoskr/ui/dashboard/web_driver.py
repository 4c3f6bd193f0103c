"""The Textual driver of a dashboard that `web` serves. `web` names it in $TEXTUAL_DRIVER."""

from textual.drivers.web_driver import WebDriver


class ServedDriver(WebDriver):
    def stop_application_mode(self) -> None:
        """Wait for the thread that reads input, which Textual leaves running for up to a tenth of a second.

        It would hand a late key or mouse move to an event loop that has closed, and Python would warn that a coroutine
        was never awaited. After the picker, it would also take input that is meant for the dashboard.
        """
        super().stop_application_mode()
        if self._key_thread.is_alive():
            self._key_thread.join()
