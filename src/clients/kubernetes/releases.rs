//! Helm's record of a release: a Secret for each revision.

use std::collections::BTreeMap;
use std::io::{Read, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::api::{GetParams, ListParams, PostParams};
use kube::core::Request;
use serde_json::{Value, json};

use super::objects::text;
use super::{Error, Server};
use crate::model::{INTERRUPTED, LiveRelease, Manifest, ReleaseMark};
use crate::yaml::{self, Reading};

const LARGEST_RELEASE: u64 = 256 << 20;

/// What a revision's Secret tells without being decoded.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Revision {
    pub number: u32,
    pub status: String,
    resource_version: String,
}

fn secrets(namespace: &str) -> Request {
    Request::new(format!("/api/v1/namespaces/{namespace}/secrets"))
}

fn secret_name(name: &str, revision: u32) -> String {
    format!("sh.helm.release.v1.{name}.v{revision}")
}

impl Server {
    /// The oldest first.
    pub async fn revisions(&self, namespace: &str, name: &str) -> Result<Vec<Revision>, Error> {
        let selector = ListParams::default().labels(&format!("owner=helm,name={name}"));
        let revision = |secret: &Value| {
            let (labels, resource_version) =
                (&secret["metadata"]["labels"], text(&secret["metadata"]["resourceVersion"]));
            Some(Revision {
                number: text(&labels["version"]).parse().ok()?,
                status: text(&labels["status"]),
                resource_version,
            })
        };
        let listed = self.items(secrets(namespace).list_metadata(&selector)?).await?;
        let mut revisions: Vec<_> = listed.iter().filter_map(revision).collect();
        revisions.sort_by_key(|revision| revision.number);
        Ok(revisions)
    }

    /// The last of `revisions`.
    pub async fn release(
        &self,
        namespace: &str,
        name: &str,
        revisions: &[Revision],
    ) -> Result<Option<LiveRelease>, Error> {
        let Some(latest) = revisions.last() else { return Ok(None) };
        let secret =
            self.send(secrets(namespace).get(&secret_name(name, latest.number), &GetParams::default())?).await?;
        let mut release = decode(&secret)?;
        let labels: BTreeMap<String, String> =
            serde_json::from_value(secret["metadata"]["labels"].clone()).unwrap_or_default();
        let values = Some(release["config"].take()).filter(Value::is_object).unwrap_or(json!({}));
        Ok(Some(LiveRelease {
            revision: latest.number,
            status: text(&release["info"]["status"]),
            description: text(&release["info"]["description"]),
            mark: ReleaseMark::from_labels(&labels),
            chart: text(&release["chart"]["metadata"]["name"]),
            version: text(&release["chart"]["metadata"]["version"]),
            values: values.into(),
            manifests: manifests(&text(&release["manifest"]), namespace, name)?,
            history: revisions.iter().map(|revision| (revision.number, revision.status.clone())).collect(),
        }))
    }

    /// Marks a revision as failed, if it is still pending.
    pub async fn unlock(&self, namespace: &str, name: &str, revision: u32) -> Result<(), Error> {
        let name = secret_name(name, revision);
        let mut secret = self.send(secrets(namespace).get(&name, &GetParams::default())?).await?;
        let mut release = decode(&secret)?;
        if text(&release["info"]["status"]).starts_with("pending-") {
            json_patch::merge(&mut release, &json!({"info": {"status": "failed", "description": INTERRUPTED}}));
            let patch = json!({"metadata": {"labels": {"status": "failed"}}, "data": {"release": encode(&release)}});
            json_patch::merge(&mut secret, &patch);
            self.send(secrets(namespace).replace(&name, &PostParams::default(), secret.to_string().into())?).await?;
        }
        Ok(())
    }
}

/// Kubernetes' base64, around helm's own, around gzipped JSON.
fn decode(secret: &Value) -> Result<Value, Error> {
    let decode = || {
        let zipped = BASE64_STANDARD.decode(BASE64_STANDARD.decode(secret["data"]["release"].as_str()?).ok()?).ok()?;
        let plain = std::io::BufReader::new(flate2::read::GzDecoder::new(&zipped[..]).take(LARGEST_RELEASE));
        serde_json::from_reader(plain).ok().filter(Value::is_object)
    };
    decode()
        .ok_or_else(|| Error::Unexpected(format!("the Secret {} holds no release", text(&secret["metadata"]["name"]))))
}

fn encode(release: &Value) -> String {
    let mut zipper = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    let zipped = zipper.write_all(release.to_string().as_bytes()).and_then(|()| zipper.finish());
    BASE64_STANDARD.encode(BASE64_STANDARD.encode(zipped.expect("memory takes any write")))
}

/// With the label and annotations that helm adds as it applies them.
fn manifests(rendered: &str, namespace: &str, name: &str) -> Result<Vec<Manifest>, Error> {
    let documents = yaml::documents_with(rendered, Reading::Rendered)
        .map_err(|problem| Error::Unexpected(format!("the release's manifest {}", problem.message)))?;
    let ownership = json!({"metadata": {
        "labels": {"app.kubernetes.io/managed-by": "Helm"},
        "annotations": {"meta.helm.sh/release-name": name, "meta.helm.sh/release-namespace": namespace},
    }});
    // What has no name, as with `generateName`, cannot be looked up.
    let named = documents.iter().filter_map(|document| Manifest::all_in(document.expose_json(), namespace).ok());
    let owned = |manifest: Manifest| {
        let mut body = Value::clone(&manifest.body);
        json_patch::merge(&mut body, &ownership);
        Manifest { body: body.into(), ..manifest }
    };
    Ok(named.flatten().map(owned).collect())
}
