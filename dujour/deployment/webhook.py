"""Sends notifications to `watch.webhook`. An undelivered message stays in an outbox until the next attempt."""

import logging
from collections.abc import Sequence
from datetime import datetime

from pydantic import Field

from dujour.core.base_model import FrozenModel
from dujour.core.workspace import Workspace
from dujour.storage.factory import get_store

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 5
MAX_OUTBOX_LENGTH = 500


class WebhookMessage(FrozenModel):
    id: str  # unchanged when the message is sent again
    kind: str
    at: datetime
    text: str
    scenario: str | None = Field(None, exclude_if=lambda scenario: scenario is None)
    code: str | None = Field(None, exclude_if=lambda code: code is None)  # set for an alert


class _Outbox(FrozenModel):
    waiting: list[WebhookMessage] = []
    sent: list[str] = []  # message ids
    is_first_attempt: bool = False  # whether `waiting` is being sent, and none of it has failed


def _post_message(url: str, message: WebhookMessage) -> bool:
    """Post `message` to `url`, and return whether it was delivered."""
    import httpx  # `dujour status` imports this module, and must start quickly.

    try:
        status_code = httpx.post(url, json=message.model_dump(mode="json"), timeout=TIMEOUT_SECONDS).status_code
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        failure_reason = type(error).__name__  # The error's text may contain `url`, which is often a secret.
    else:
        if httpx.codes.is_success(status_code):
            return True
        failure_reason = f"status {status_code}"
    logger.warning("The webhook failed (%s). Delivery is retried later.", failure_reason)
    return False


def count_undelivered_messages(workspace: Workspace) -> int:
    """Return the number of messages that wait for a retry. Those that are being sent for the first time do not."""
    outbox = get_store(workspace).read_record(workspace.paths.webhook_outbox, _Outbox, _Outbox())
    return 0 if outbox.is_first_attempt else len(outbox.waiting)


def send_notifications(workspace: Workspace, messages: Sequence[WebhookMessage] = ()) -> None:
    """Send the undelivered messages and then `messages`, in order, until one fails. Ids already sent are skipped."""
    url = workspace.settings.watch.webhook
    if not url:
        return
    store = get_store(workspace)
    path = workspace.paths.webhook_outbox
    outbox = store.read_record(path, _Outbox, _Outbox())
    if not outbox.waiting and all(message.id in outbox.sent for message in messages):
        return
    with store.acquire_lock(path):
        outbox = store.read_record(path, _Outbox, _Outbox())
        pending_by_id = {
            message.id: message for message in (*outbox.waiting, *messages) if message.id not in outbox.sent
        }
        pending_messages = list(pending_by_id.values())[-MAX_OUTBOX_LENGTH:]
        outbox = outbox.replace(waiting=pending_messages, is_first_attempt=not outbox.waiting)
        store.write_record(path, outbox)
        while outbox.waiting and _post_message(url, outbox.waiting[0]):
            sent_ids = [*outbox.sent, outbox.waiting[0].id][-MAX_OUTBOX_LENGTH:]
            outbox = outbox.replace(waiting=outbox.waiting[1:], sent=sent_ids)
            store.write_record(path, outbox)
        if outbox.waiting:
            store.write_record(path, outbox.replace(is_first_attempt=False))
