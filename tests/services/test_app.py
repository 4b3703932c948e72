import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client import CollectorRegistry

from tests.support import serving
from tokenwire.clients import RenderClient
from tokenwire.core import ServiceError
from tokenwire.services import embedded, render
from tokenwire.services._app import create_service
from tokenwire.services._loader import Loader


def test_service_is_live_while_it_loads_and_an_early_request_is_not_lost():
    go_on = threading.Event()
    loader = Loader(go_on.wait)
    app = create_service("slow", loader, CollectorRegistry(), api_key=None, bad_input_status=400)

    @app.get("/work")
    async def work():
        return await loader.get()

    with serving(app, wait=False) as url, ThreadPoolExecutor() as pool:
        early = pool.submit(httpx.get, f"{url}/work")
        assert httpx.get(f"{url}/health").status_code == 200
        assert httpx.get(f"{url}/ready").status_code == 503
        go_on.set()
        assert early.result().json() is True
        assert httpx.get(f"{url}/ready").status_code == 200


async def test_service_that_cannot_load_says_why_and_nobody_waits_for_it(tmp_path):
    with serving(render.create_app(str(tmp_path)), wait=False) as url:
        async with RenderClient(url) as client:
            with pytest.raises(ServiceError, match=r"Loading failed.*has no tokenizer\.json"):
                await client.wait_ready(30)


@pytest.mark.parametrize("service", [render, embedded])
def test_key_guards_every_route_but_the_probes_and_metrics(tiny, service):
    with serving(service.create_app(str(tiny), api_key="sesame")) as url:
        paths = httpx.get(f"{url}/openapi.json", headers={"Authorization": "Bearer sesame"}).json()["paths"]
        open_paths = {
            path
            for path, methods in paths.items()
            for method in methods
            for headers in ({}, {"Authorization": "Bearer wrong"})
            if httpx.request(method, url + path, headers=headers).status_code != 401
        }
    assert open_paths == {"/health", "/ready", "/metrics"} < set(paths)


def test_unknown_route_has_the_error_shape_and_no_metric_label_of_its_own(render_url):
    error = httpx.get(f"{render_url}/nowhere").json()["error"]
    assert error == {"message": "GET /nowhere: Not Found", "type": "NotFoundError", "param": None, "code": 404}
    httpx.get(f"{render_url}/config")
    metrics = httpx.get(f"{render_url}/metrics").text
    assert 'route="/config",status="200"' in metrics
    assert "nowhere" not in metrics
