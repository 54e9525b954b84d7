//! The way to a real API server: for callers' requests, and to keep the mirror in step with it.

use std::collections::VecDeque;
use std::error::Error;
use std::net::SocketAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use http::{Method, StatusCode};
use rustls::pki_types::CertificateDer;
use serde_json::Value;
use tokio::sync::Mutex;

use super::{User, with_store};
use crate::Simulator;
use crate::endpoint::Body;
use crate::kubernetes::mirror::{self, Write};

type Failure = Box<dyn Error + Send + Sync>;

pub struct Upstream {
    etcd_cluster: u64,
    address: SocketAddr,
    etcd: SocketAddr,
    token: String,
    client: reqwest::Client,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    unsent: VecDeque<Write>,
    /// etcd's revision when the mirror was last filled.
    mirrored: Value,
}

impl Upstream {
    pub(super) fn new(
        etcd_cluster: u64,
        (address, etcd): (SocketAddr, SocketAddr),
        certificate: CertificateDer<'static>,
        token: String,
    ) -> Result<Self, Failure> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(certificate)?;
        let tls = rustls::ClientConfig::builder_with_provider(kedge_sys::crypto::provider())
            .with_safe_default_protocol_versions()?;
        let tls = tls.with_root_certificates(roots).with_no_client_auth();
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .no_proxy()
            .build()?;
        Ok(Self {
            etcd_cluster,
            address,
            etcd,
            token,
            client,
            progress: Mutex::default(),
        })
    }

    fn request(&self, method: Method, path: &str) -> reqwest::RequestBuilder {
        self.client
            .request(method, format!("https://{}{path}", self.address))
            .bearer_auth(&self.token)
    }

    pub(super) async fn is_ready(&self) -> bool {
        self.request(Method::GET, "/readyz")
            .send()
            .await
            .is_ok_and(|response| response.status().is_success())
    }

    /// Through etcd's JSON gateway, which sends one line for each chunk.
    pub async fn snapshot(&self) -> Result<Vec<u8>, Failure> {
        let url = format!("http://{}/v3/maintenance/snapshot", self.etcd);
        let reply = self
            .client
            .post(url)
            .body("{}")
            .send()
            .await?
            .error_for_status()?;
        let mut file = Vec::new();
        for line in serde_json::Deserializer::from_slice(&reply.bytes().await?).into_iter::<Value>()
        {
            let line = line?;
            BASE64_STANDARD.decode_vec(
                line["result"]["blob"].as_str().ok_or("etcd broke off")?,
                &mut file,
            )?;
        }
        Ok(file)
    }

    /// The real server judges anyone but an administrator by its own RBAC.
    pub(super) async fn forward(
        &self,
        request: http::Request<Bytes>,
        user: Option<&User>,
    ) -> reqwest::Result<http::Response<Body>> {
        let query = request.uri().query().unwrap_or_default();
        // A reply is passed on whole, so a watch ends after a second and its client resumes it. The
        // first value counts.
        let watches = query
            .split('&')
            .any(|option| option == "watch=true" || option == "watch=1");
        let path = format!(
            "{}?{}{query}",
            request.uri().path(),
            if watches { "timeoutSeconds=1&" } else { "" }
        );
        let mut onward = self.request(request.method().clone(), &path);
        for (name, value) in request
            .headers()
            .iter()
            .filter(|(name, _)| [ACCEPT, CONTENT_TYPE, USER_AGENT].contains(name))
        {
            onward = onward.header(name, value);
        }
        if let Some(User { name, groups }) = user {
            onward = onward.header("Impersonate-User", &**name);
            onward = groups.iter().fold(onward, |onward, group| {
                onward.header("Impersonate-Group", group)
            });
        }
        let reply = onward.body(request.into_body()).send().await?;
        let status = reply.status();
        let headers = reply.headers().clone();
        let mut response = http::Response::new(Body::from(reply.bytes().await?));
        *response.status_mut() = status;
        let kept = [CONTENT_TYPE, RETRY_AFTER]
            .into_iter()
            .filter_map(|name| Some((name.clone(), headers.get(name)?.clone())));
        response.headers_mut().extend(kept);
        Ok(response)
    }

    /// Sends what the simulator has written to the mirror, and then makes the mirror equal the real
    /// objects.
    pub(super) async fn synchronise(&self, simulator: &Simulator) -> Result<(), Failure> {
        let mut progress = self.progress.lock().await;
        while let Some(writes) = with_store(simulator, self.etcd_cluster, mirror::take_writes) {
            progress.unsent.extend(writes);
            while let Some(write) = progress.unsent.front() {
                self.send(write).await?;
                progress.unsent.pop_front();
                progress.mirrored = Value::Null;
            }
            let revision =
                self.get("/api/v1/namespaces?limit=1").await?["metadata"]["resourceVersion"].take();
            if revision == progress.mirrored {
                break;
            }
            let lists =
                futures::future::try_join_all(mirror::LISTS.map(|path| self.get(path))).await?;
            if with_store(simulator, self.etcd_cluster, |store| {
                mirror::fill(store, lists)
            }) == Some(true)
            {
                progress.mirrored = revision;
                break;
            }
        }
        Ok(())
    }

    async fn get(&self, path: &str) -> Result<Value, Failure> {
        Ok(serde_json::from_slice(
            &self
                .request(Method::GET, path)
                .send()
                .await?
                .error_for_status()?
                .bytes()
                .await?,
        )?)
    }

    /// Until the mirror has read a new Node back, it knows it by a uid of its own making. The
    /// garbage collector would delete a pod that names that uid as its owner.
    async fn with_real_owner(&self, object: &Value) -> Value {
        let mut object = object.clone();
        if let Some(owner) = object.pointer_mut("/metadata/ownerReferences/0")
            && owner["kind"] == "Node"
            && let Some(name) = owner["name"].as_str()
            && let Ok(mut node) = self.get(&format!("/api/v1/nodes/{name}")).await
        {
            owner["uid"] = node["metadata"]["uid"].take();
        }
        object
    }

    async fn send(
        &self,
        Write {
            method,
            path,
            content_type,
            body,
        }: &Write,
    ) -> reqwest::Result<()> {
        let reply = self
            .request(method.clone(), path)
            .header(CONTENT_TYPE, *content_type)
            .body(self.with_real_owner(body).await.to_string())
            .send()
            .await?;
        // Those two mean that somebody else came first, which the mirror is about to learn.
        let status = reply.status();
        if !status.is_success() && status != StatusCode::NOT_FOUND && status != StatusCode::CONFLICT
        {
            tracing::warn!("simulator: the real Kubernetes refused {method} {path} with {status}");
        }
        Ok(())
    }
}
