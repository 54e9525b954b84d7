//! The page, the metrics, the health checks and the webhook. Nothing here controls the daemon.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http::header::{
    ALLOW, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST, X_CONTENT_TYPE_OPTIONS,
};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use super::config::HostName;
use super::{Daemon, webhook};
use crate::report::{metrics, page};
use kedge_base::problem::Problem;

const MAX_CONNECTIONS: usize = 128;
/// Each connection carries one request, so that idle ones cannot use the others up.
const LONGEST_CONNECTION: Duration = Duration::from_secs(10);
const LARGEST_HEAD: usize = 32 << 10;
const WEBHOOK: &str = "/webhook";

type Reply = Response<Full<Bytes>>;

pub struct HttpListener {
    listener: TcpListener,
    is_on_loopback: bool,
    is_for_webhook_only: bool,
}

impl HttpListener {
    pub fn open(address: SocketAddr, is_for_webhook_only: bool) -> Result<Self, Problem> {
        let bound = std::net::TcpListener::bind(address);
        let listener = bound.and_then(|bound| {
            bound
                .set_nonblocking(true)
                .and_then(|()| TcpListener::from_std(bound))
        });
        let is_on_loopback = address.ip().to_canonical().is_loopback();
        listener
            .map(|listener| Self {
                listener,
                is_on_loopback,
                is_for_webhook_only,
            })
            .map_err(|error| {
                Problem::new(format!("cannot listen on {address}: {error}"))
                    .hint("set `listen` to a free port, or to `off`")
            })
    }

    pub fn url(&self) -> Option<String> {
        self.listener
            .local_addr()
            .ok()
            .map(|address| format!("http://{address}"))
    }

    pub async fn serve(&self, daemon: &Daemon) -> Infallible {
        let serve_connection = |stream| {
            let service = service_fn(|request| async {
                Ok::<_, Infallible>(self.answer(request, daemon).await)
            });
            let mut builder = http1::Builder::new();
            builder
                .keep_alive(false)
                .half_close(true)
                .max_buf_size(LARGEST_HEAD);
            timeout(
                LONGEST_CONNECTION,
                builder.serve_connection(TokioIo::new(stream), service),
            )
        };
        let mut open = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = self.listener.accept(), if open.len() < MAX_CONNECTIONS => match accepted {
                    Ok((stream, _)) => open.push(serve_connection(stream)),
                    // Such as a lack of descriptors, which passes.
                    Err(_) => sleep(Duration::from_millis(100)).await,
                },
                Some(_) = open.next() => {}
            }
        }
    }

    async fn answer(&self, request: Request<Incoming>, daemon: &Daemon) -> Reply {
        let is_read = [Method::GET, Method::HEAD].contains(request.method());
        let is_foreign = self.has_foreign_host(&request, &daemon.setup().config.allowed_hosts);
        // A probe gets its status under any name, but not the cause, which may name a cluster.
        let probe_reply = |error: Option<String>| match error {
            Some(_) if is_foreign => status_reply(StatusCode::SERVICE_UNAVAILABLE),
            error => probe_reply(error),
        };
        match request.uri().path() {
            WEBHOOK if request.method() == Method::POST => {
                status_reply(handle_webhook(request, daemon).await)
            }
            WEBHOOK => method_not_allowed("POST"),
            _ if self.is_for_webhook_only => status_reply(StatusCode::NOT_FOUND),
            "/" | "/metrics" | "/healthz" | "/readyz" if !is_read => {
                method_not_allowed("GET, HEAD")
            }
            "/" | "/metrics" if is_foreign => {
                let body = "this host name is not among `allowedHosts` in kedge's config\n";
                reply(
                    StatusCode::FORBIDDEN,
                    "text/plain; charset=utf-8",
                    body.into(),
                )
            }
            "/" => reply(StatusCode::OK, "text/html; charset=utf-8", daemon.page()),
            "/metrics" => reply(StatusCode::OK, metrics::CONTENT_TYPE, daemon.metrics()),
            "/healthz" => probe_reply(daemon.liveness_error()),
            "/readyz" => probe_reply(daemon.liveness_error().or_else(|| daemon.readiness_error())),
            _ => status_reply(StatusCode::NOT_FOUND),
        }
    }

    /// By DNS rebinding, a web page can have a browser read from loopback, but only under the
    /// page's own name.
    fn has_foreign_host(&self, request: &Request<Incoming>, allowed: &[HostName]) -> bool {
        if !self.is_on_loopback && allowed.is_empty() {
            return false;
        }
        let is_known = |host: &HeaderValue| {
            let name = HostName::try_from(String::from_utf8_lossy(host.as_bytes()).into_owned());
            name.is_ok_and(|name| name.bypasses_dns() || allowed.contains(&name))
        };
        !request.headers().get_all(HOST).iter().all(is_known)
    }
}

async fn handle_webhook(request: Request<Incoming>, daemon: &Daemon) -> StatusCode {
    let Some(secret) = daemon.setup().webhook_secret.clone() else {
        return StatusCode::NOT_FOUND;
    };
    let genuine = webhook::authenticate(request, &secret).await;
    genuine
        .inspect(|()| daemon.pushed.notify_one())
        .err()
        .unwrap_or(StatusCode::ACCEPTED)
}

fn probe_reply(error: Option<String>) -> Reply {
    let status = if error.is_some() {
        StatusCode::SERVICE_UNAVAILABLE
    } else {
        StatusCode::OK
    };
    reply(
        status,
        "text/plain; charset=utf-8",
        error.unwrap_or("ok".into()) + "\n",
    )
}

fn method_not_allowed(methods: &'static str) -> Reply {
    let mut reply = status_reply(StatusCode::METHOD_NOT_ALLOWED);
    reply
        .headers_mut()
        .insert(ALLOW, HeaderValue::from_static(methods));
    reply
}

fn status_reply(status: StatusCode) -> Reply {
    reply(status, "text/plain; charset=utf-8", format!("{status}\n"))
}

fn reply(status: StatusCode, content_type: &'static str, body: String) -> Reply {
    let head = Response::builder()
        .status(status)
        .header(CONTENT_TYPE, content_type)
        .header(CACHE_CONTROL, "no-store");
    let head = head
        .header(CONTENT_SECURITY_POLICY, page::POLICY)
        .header(X_CONTENT_TYPE_OPTIONS, "nosniff");
    head.body(body.into()).expect("the headers are constants")
}
