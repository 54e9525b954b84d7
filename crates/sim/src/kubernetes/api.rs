//! kube-apiserver: who is let in, which etcd answers, and which path means what. It speaks JSON,
//! and has no watches.

mod discovery;
mod failure;
mod objects;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, StatusCode};

use self::failure::Failure;
use self::objects::Target;
use super::real::{Forward, Upstream};
use super::store::Store;
use crate::endpoint::{Body, Dropped, Peer};
use crate::guests::{Faults, Guests};
use crate::hardware::DiskId;
use kedge_base::Time;

type Answer = Result<(StatusCode, String), Failure>;

struct Request<'a> {
    method: &'a Method,
    path: Vec<String>,
    query: BTreeMap<String, String>,
    content_type: &'a str,
    body: &'a [u8],
    now: Time,
}

impl<'a> Request<'a> {
    fn new(request: &'a http::Request<Bytes>, now: Time) -> Self {
        let segments = request
            .uri()
            .path()
            .split('/')
            .filter(|segment| !segment.is_empty());
        let content_type = request
            .headers()
            .get(CONTENT_TYPE)
            .and_then(|value| value.to_str().ok());
        Self {
            method: request.method(),
            path: segments
                .map(|segment| {
                    percent_encoding::percent_decode_str(segment)
                        .decode_utf8_lossy()
                        .into()
                })
                .collect(),
            query: url::form_urlencoded::parse(
                request.uri().query().unwrap_or_default().as_bytes(),
            )
            .into_owned()
            .collect(),
            content_type: content_type
                .and_then(|value| value.split(';').next())
                .unwrap_or("application/json"),
            body: request.body(),
            now,
        }
    }

    fn option(&self, key: &str) -> &str {
        self.query.get(key).map_or("", String::as_str)
    }

    fn writes(&self) -> bool {
        self.method != Method::GET && self.option("dryRun").is_empty()
    }
}

impl Guests {
    pub(crate) fn serve_kubernetes(
        &mut self,
        disk: DiskId,
        peer: &Peer,
        original: &http::Request<Bytes>,
    ) -> Result<http::Response<Body>, Dropped> {
        let request = Request::new(original, self.timeline.now());
        self.stats.kubernetes.count(request.writes());
        let etcd_cluster = self.machines[&disk]
            .cluster()
            .and_then(|id| self.clusters.get(&id)?.etcd_cluster());
        if let Some(etcd_cluster) = etcd_cluster
            && request.writes()
        {
            self.referee
                .judge_kubernetes_write(&etcd_cluster.store, request.method, &request.path);
        }
        if let Some(upstream) = self.real_server(disk, peer, &request) {
            let writes = request.writes();
            let loses_reply =
                writes && Faults::consume_one(&mut self.faults.lost_kubernetes_replies);
            let mut response = http::Response::new(Body::default());
            response.extensions_mut().insert(Forward {
                upstream,
                request: original.clone(),
                user: (peer.user.clone().zip(peer.roles.clone()))
                    .filter(|_| !is_administrator(peer))
                    .map(|(name, groups)| super::real::User { name, groups }),
                writes,
                loses_reply,
            });
            return Ok(response);
        }
        let (status, text) = self
            .answer(disk, peer, &request)
            .unwrap_or_else(Failure::into_answer);
        if request.writes() {
            self.settle();
            if Faults::consume_one(&mut self.faults.lost_kubernetes_replies) {
                return Err(Dropped);
            }
        }
        let content_type = if text.starts_with('{') {
            "application/json"
        } else {
            "text/plain; charset=utf-8"
        };
        let mut response = http::Response::new(Body::from(Bytes::from(text)));
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        Ok(response)
    }

    /// The real API server, if there is one and nothing simulated stands in the request's way.
    fn real_server(&self, disk: DiskId, peer: &Peer, request: &Request) -> Option<Arc<Upstream>> {
        let machine = &self.machines[&disk];
        let etcd_cluster = self
            .etcd_cluster_of(machine)
            .filter(|etcd_cluster| !(etcd_cluster.has_alarm() && request.writes()))?;
        let passes = peer.roles.is_some()
            && machine.boot.as_ref()?.etcd_is_healthy()
            && request.path != ["version"];
        if passes {
            etcd_cluster.store.upstream.clone()
        } else {
            None
        }
    }

    fn answer(&mut self, disk: DiskId, peer: &Peer, request: &Request) -> Answer {
        // Talos turns anonymous requests off, even for the health checks.
        peer.roles
            .as_ref()
            .ok_or_else(|| Failure::new(401, "Unauthorized", "Unauthorized"))?;
        let machine = &self.machines[&disk];
        if self.etcd_cluster_of(machine).is_some_and(|etcd_cluster| {
            etcd_cluster.store.is_mirror() && etcd_cluster.store.upstream.is_none()
        }) {
            return Err(Failure::new(
                503,
                "ServiceUnavailable",
                "the API server is starting",
            ));
        }
        let boot = machine.boot.as_ref().filter(|boot| boot.etcd_is_healthy());
        let place = boot.and(machine.cluster().zip(machine.disk.etcd));
        match request.path.join("/").as_str() {
            "version" => return Ok((StatusCode::OK, discovery::version(machine).to_string())),
            "readyz" | "livez" | "healthz" if place.is_some() => {
                return Ok((StatusCode::OK, "ok".to_owned()));
            }
            "readyz" | "livez" | "healthz" => {
                return Ok((
                    StatusCode::INTERNAL_SERVER_ERROR,
                    "[-]etcd failed: reason withheld\n".to_owned(),
                ));
            }
            _ => {}
        }
        if !is_administrator(peer) {
            return Err(Failure::new(
                403,
                "Forbidden",
                "forbidden: the user is in no group that may do this",
            ));
        }
        let etcd_cluster = place.and_then(|(id, data)| {
            Some((
                id,
                self.clusters
                    .get_mut(&id)?
                    .etcd_cluster_by_id(data.etcd_cluster)?,
            ))
        });
        let (cluster, etcd_cluster) =
            etcd_cluster.ok_or_else(|| Failure::new(500, "", "etcdserver: request timed out"))?;
        if request.method == Method::GET {
            if let Some(stale) = self.faults.stale_stores.get(&etcd_cluster.id)
                && Faults::consume_one(&mut self.faults.stale_reads)
            {
                return read(stale, request);
            }
            return read(&etcd_cluster.store, request);
        }
        let target = Target::of(&etcd_cluster.store, &request.path)?;
        if !request.writes() {
            return target.write(&mut etcd_cluster.store.clone(), request);
        }
        if etcd_cluster.has_alarm() {
            return Err(Failure::new(
                500,
                "",
                "etcdserver: mvcc: database space exceeded",
            ));
        }
        let answer = target.write(&mut etcd_cluster.store, request);
        self.referee.judge_cordons(cluster, &etcd_cluster.store);
        answer
    }
}

fn is_administrator(peer: &Peer) -> bool {
    peer.roles
        .as_ref()
        .is_some_and(|groups| groups.iter().any(|group| group == "system:masters"))
}

fn read(store: &Store, request: &Request) -> Answer {
    match discovery::describe(store, &request.path) {
        Some(description) => Ok((StatusCode::OK, description.to_string())),
        None => Target::of(store, &request.path)?.read(store, request),
    }
}
