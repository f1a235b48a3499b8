"""The page at /, and its files. They hold no data, so they need no key."""

from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse, JSONResponse

from spanwise.server.launching.settings import form_fields

_FOLDER = Path(__file__).with_name("page")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # Even if a model's words were ever taken for markup, they could neither run nor reach another host.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
FILES = {f"/page/{file.relative_to(_FOLDER).as_posix()}": file for file in _FOLDER.rglob("*.*")}
FILES["/"] = _FOLDER / "index.html"
FORM = "/page/form.json"

router = APIRouter()


@router.get("/")
async def index() -> FileResponse:
    return await part("index.html")


@router.get(FORM)
async def form() -> JSONResponse:
    return JSONResponse(form_fields(), headers=_HEADERS)


@router.get("/page/{name:path}")
async def part(name: str) -> FileResponse:
    if (file := FILES.get(f"/page/{name}")) is None:
        raise HTTPException(404)
    return FileResponse(file, media_type=_TYPES.get(file.suffix), headers=_HEADERS)
