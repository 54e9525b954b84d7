//! A chart repository with the chart `hello` and a stand-in for Cilium's, served beside the Image
//! Factory.

use bytes::Bytes;
use http::StatusCode;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::endpoint::Body;

pub const PATH: &str = "/charts";
pub const HELLO_VERSIONS: [&str; 2] = ["1.0.0", "1.1.0"];

const VALUES: &str = "replicas: 1\nmessage: Hello\nnodeSelector: {}\n";
/// The simulated kubelets take any DaemonSet of this name for a CNI.
const CILIUM: &str = "apiVersion: apps/v1
kind: DaemonSet
metadata: {name: cilium}
spec:
  selector: {matchLabels: {k8s-app: cilium}}
  template:
    metadata: {labels: {k8s-app: cilium}}
    spec:
      hostNetwork: true
      tolerations: [{operator: Exists}]
      containers: [{name: agent, image: 'registry.example/cilium:{{ .Chart.Version }}'}]
";
/// A name, a version and the templates.
type Chart = (&'static str, &'static str, &'static str);
const CHARTS: [Chart; 3] = [
    ("hello", HELLO_VERSIONS[0], HELLO),
    ("hello", HELLO_VERSIONS[1], HELLO),
    ("cilium", "1.19.0", CILIUM),
];
const HELLO: &str = r#"apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  message: {{ .Values.message | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {app: {{ .Release.Name }}}
  template:
    metadata:
      labels: {app: {{ .Release.Name }}}
    spec:
      nodeSelector: {{ toJson .Values.nodeSelector }}
      containers:
        - name: hello
          image: registry.example/hello:{{ .Chart.Version }}
          envFrom:
            - configMapRef: {name: {{ .Release.Name }}}
"#;

/// `file` is what follows `PATH`.
pub fn serve(file: &str) -> http::Response<Body> {
    let archive_name = |(name, version, _): Chart| format!("{name}-{version}.tgz");
    let entry = |chart @ (name, version, _): Chart| {
        let digest = hex::encode(Sha256::digest(archive(chart)));
        json!({"apiVersion": "v2", "name": name, "version": version, "digest": digest, "urls": [archive_name(chart)]})
    };
    let entries = |name| {
        Vec::from_iter(
            CHARTS
                .into_iter()
                .filter(|chart| chart.0 == name)
                .map(entry),
        )
    };
    let file = file.trim_start_matches('/');
    let (status, body) = match CHARTS
        .into_iter()
        .find(|chart| file == archive_name(*chart))
    {
        Some(chart) => (StatusCode::OK, archive(chart)),
        None if file == "index.yaml" => {
            let entries = json!({"hello": entries("hello"), "cilium": entries("cilium")});
            (
                StatusCode::OK,
                json!({"apiVersion": "v1", "entries": entries})
                    .to_string()
                    .into(),
            )
        }
        None => (StatusCode::NOT_FOUND, "404 page not found\n".into()),
    };
    http::Response::builder()
        .status(status)
        .body(Bytes::from(body).into())
        .expect("the head is constant")
}

fn archive((chart, version, templates): Chart) -> Vec<u8> {
    let description = format!("apiVersion: v2\nname: {chart}\nversion: {version}\n");
    let pack = || {
        let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(
            Vec::new(),
            flate2::Compression::fast(),
        ));
        for (name, text) in [
            ("Chart.yaml", &*description),
            ("values.yaml", VALUES),
            ("templates/all.yaml", templates),
        ] {
            let mut header = tar::Header::new_ustar();
            header.set_size(text.len() as u64);
            header.set_mode(0o644);
            archive.append_data(&mut header, format!("{chart}/{name}"), text.as_bytes())?;
        }
        archive.into_inner()?.finish()
    };
    pack().expect("memory takes any write")
}
