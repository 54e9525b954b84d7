//! A chart repository with one chart, `hello`, served beside the Image Factory.

use bytes::Bytes;
use http::StatusCode;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::endpoint::Body;

pub const PATH: &str = "/charts";
pub const HELLO_VERSIONS: [&str; 2] = ["1.0.0", "1.1.0"];

const VALUES: &str = "replicas: 1\nmessage: Hello\nnodeSelector: {}\n";
const TEMPLATES: &str = r#"apiVersion: v1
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
    let archive_name = |version| format!("hello-{version}.tgz");
    let entry = |version| {
        let digest = hex::encode(Sha256::digest(archive(version)));
        json!({"apiVersion": "v2", "name": "hello", "version": version, "digest": digest, "urls": [archive_name(version)]})
    };
    let file = file.trim_start_matches('/');
    let (status, body) = match HELLO_VERSIONS.into_iter().find(|version| file == archive_name(version)) {
        Some(version) => (StatusCode::OK, archive(version)),
        None if file == "index.yaml" => (
            StatusCode::OK,
            json!({"apiVersion": "v1", "entries": {"hello": HELLO_VERSIONS.map(entry)}}).to_string().into(),
        ),
        None => (StatusCode::NOT_FOUND, "404 page not found\n".into()),
    };
    http::Response::builder().status(status).body(Bytes::from(body).into()).expect("the head is constant")
}

fn archive(version: &str) -> Vec<u8> {
    let description = format!("apiVersion: v2\nname: hello\nversion: {version}\n");
    let pack = || {
        let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
        for (name, text) in
            [("Chart.yaml", &*description), ("values.yaml", VALUES), ("templates/hello.yaml", TEMPLATES)]
        {
            let mut header = tar::Header::new_ustar();
            header.set_size(text.len() as u64);
            header.set_mode(0o644);
            archive.append_data(&mut header, format!("hello/{name}"), text.as_bytes())?;
        }
        archive.into_inner()?.finish()
    };
    pack().expect("memory takes any write")
}
