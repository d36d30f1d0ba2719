"""The Imports page: upload, preview, import and undo a file."""

import json
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import StreamingResponse

from pgcn.api.access import AccessPolicy
from pgcn.api.service import CurrentService
from pgcn.dashboard import uploads
from pgcn.dashboard.jobs import BackgroundJob, MessageSender, check_capacity
from pgcn.dashboard.rendering import render_fragment, render_page
from pgcn.errors import UserError
from pgcn.store.database import Store
from pgcn.store.events import imports

router = APIRouter(prefix="/dashboard/imports", include_in_schema=False)

_MAX_IMPORTS = 50


@router.get("")
def list_imports(request: Request, service: CurrentService) -> Response:
    with service.store.read() as connection:
        records = imports.list_imports(connection, _MAX_IMPORTS)
    return render_page(request, "imports.html", records=records, limit=_MAX_IMPORTS)


@router.post("")
@AccessPolicy(max_bytes=uploads.MAX_BYTES, media_type="application/octet-stream", is_streamed=True)
async def upload_file(
    request: Request, service: CurrentService, options: Annotated[uploads.UploadOptions, Query()]
) -> Response:
    """Stream JSON Lines of progress, then the result. The file is deleted afterwards."""
    check_capacity()
    body = await uploads.receive_upload(request)
    try:
        job = BackgroundJob(partial(uploads.import_upload, body, options), service.settings)
    except UserError:
        body.file.close()
        raise
    job.task.add_done_callback(lambda _task: body.file.close())
    return StreamingResponse(
        _stream_json_lines(job, options),
        media_type="application/x-ndjson",
        headers={"X-Accel-Buffering": "no"},
    )


async def _stream_json_lines(
    job: BackgroundJob, options: uploads.UploadOptions
) -> AsyncIterator[str]:
    try:
        async for message in job.iterate_messages():
            if isinstance(message, UserError):
                message = uploads.UploadResult(None, str(message), None)
            if isinstance(message, uploads.UploadResult):
                html = render_fragment(
                    "upload_result.html",
                    options=options,
                    sample=message.report and uploads.build_row_sample(message.report),
                    **message._asdict(),
                )
                yield json.dumps({"html": html, "bad_rows": message.bad_rows}) + "\n"
            else:
                yield json.dumps({"progress": message}) + "\n"
    except BaseException:
        if options.dry_run:  # The client disconnected. Only a real import keeps running.
            job.stop()
        raise


@router.post("/{number}/undo", status_code=204)
async def undo_import(
    service: CurrentService, number: Annotated[int, Path(ge=0, le=2**53)]
) -> None:
    """Respond once the undo has started. The list of imports shows its progress."""
    job = BackgroundJob(partial(_run_undo, number), service.settings)
    if isinstance(first_message := await anext(job.iterate_messages(), None), UserError):
        raise first_message


def _run_undo(number: int, store: Store, send_message: MessageSender) -> None:
    imports.undo_import(store, number, send_message)
