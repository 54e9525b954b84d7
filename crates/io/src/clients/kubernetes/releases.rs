//! Helm's record of a release: a Secret for each revision.

mod listing;
mod operations;
mod takeover;

pub use listing::ReleaseSummary;

use kedge_model::ReleaseStatus;
use std::collections::BTreeMap;
use std::io::{Read, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::api::{GetParams, ListParams, PostParams};
use kube::core::Request;
use serde_json::{Value, json};

use super::objects::{items, text};
use super::{Error, Server};
use crate::clients::helm::contents;
use kedge_model::{
    Contents, INTERRUPTED, LiveRelease, Manifest, ReleaseMark, ReleaseName, Vocabulary,
};

const LARGEST_RELEASE: u64 = 256 << 20;

/// What a revision's Secret tells without being decoded.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Revision {
    pub number: u32,
    pub status: ReleaseStatus,
    resource_version: String,
}

impl Revision {
    pub fn is_installed(&self) -> bool {
        self.status != ReleaseStatus::Uninstalled
    }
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
            let labels = &secret["metadata"]["labels"];
            let resource_version = text(&secret["metadata"]["resourceVersion"]);
            Some(Revision {
                number: text(&labels["version"]).parse().ok()?,
                status: text(&labels["status"]).as_str().into(),
                resource_version,
            })
        };
        let listed = self
            .items(secrets(namespace).list_metadata(&selector)?)
            .await?;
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
        let Some(latest) = revisions.last() else {
            return Ok(None);
        };
        let secret = self
            .send(secrets(namespace).get(&secret_name(name, latest.number), &GetParams::default())?)
            .await?;
        let mut release = decode(&secret)?;
        let labels: BTreeMap<String, String> =
            serde_json::from_value(secret["metadata"]["labels"].clone()).unwrap_or_default();
        let values = Some(release["config"].take())
            .filter(Value::is_object)
            .unwrap_or(json!({}));
        Ok(Some(LiveRelease {
            revision: latest.number,
            status: text(&release["info"]["status"]).as_str().into(),
            description: text(&release["info"]["description"]),
            mark: ReleaseMark::from_labels(&labels),
            chart: text(&release["chart"]["metadata"]["name"]),
            version: text(&release["chart"]["metadata"]["version"]),
            values: values.into(),
            contents: contents::of_release(&release, ReleaseName { namespace, name })
                .map_err(Error::Unexpected)?,
            may_have_crds: crd_files(&release).next().is_some()
                || release["chart"]["metadata"]["dependencies"][0].is_object(),
            history: revisions
                .iter()
                .map(|revision| (revision.number, revision.status.clone()))
                .collect(),
        }))
    }

    async fn stored(&self, release: ReleaseName<'_>, revision: u32) -> Result<Value, Error> {
        let request = secrets(release.namespace)
            .get(&secret_name(release.name, revision), &GetParams::default())?;
        decode(&self.send(request).await?)
    }

    async fn contents(&self, release: ReleaseName<'_>, revision: u32) -> Result<Contents, Error> {
        contents::of_release(&self.stored(release, revision).await?, release)
            .map_err(Error::Unexpected)
    }

    /// Whether a revision was applied server-side. Helm 3 never does that, and notes nothing.
    pub(crate) async fn is_server_side(
        &self,
        release: ReleaseName<'_>,
        revision: u32,
    ) -> Result<bool, Error> {
        let stored = super::ignore_not_found(self.stored(release, revision).await)?;
        Ok(stored.is_some_and(|stored| stored["apply_method"] == "ssa"))
    }

    /// What can be read of a revision's own `crds/`.
    pub(super) async fn stored_crds(
        &self,
        release: ReleaseName<'_>,
        revision: u32,
    ) -> Result<Vec<Manifest>, Error> {
        let objects = |file: &Value| {
            let bytes = BASE64_STANDARD.decode(file["data"].as_str()?).ok()?;
            let text = String::from_utf8_lossy(&bytes);
            contents::objects(&text, release.namespace, &mut Vocabulary::default()).ok()
        };
        let stored = self.stored(release, revision).await?;
        Ok(crd_files(&stored).filter_map(objects).flatten().collect())
    }

    /// Marks a revision as failed, if it is still pending.
    pub(crate) async fn unlock(
        &self,
        namespace: &str,
        name: &str,
        revision: u32,
    ) -> Result<(), Error> {
        let name = secret_name(name, revision);
        let mut secret = self
            .send(secrets(namespace).get(&name, &GetParams::default())?)
            .await?;
        let mut release = decode(&secret)?;
        if text(&release["info"]["status"]).starts_with("pending-") {
            json_patch::merge(
                &mut release,
                &json!({"info": {"status": "failed", "description": INTERRUPTED}}),
            );
            let patch = json!({"metadata": {"labels": {"status": "failed"}}, "data": {"release": encode(&release)}});
            json_patch::merge(&mut secret, &patch);
            self.send(secrets(namespace).replace(
                &name,
                &PostParams::default(),
                secret.to_string().into(),
            )?)
            .await?;
        }
        Ok(())
    }
}

fn crd_files(release: &Value) -> impl Iterator<Item = &Value> {
    items(&release["chart"]["files"]).filter(|file| text(&file["name"]).starts_with("crds/"))
}

/// Kubernetes' base64, around helm's own, around gzipped JSON.
fn decode(secret: &Value) -> Result<Value, Error> {
    let decode = || {
        let zipped = BASE64_STANDARD
            .decode(
                BASE64_STANDARD
                    .decode(secret["data"]["release"].as_str()?)
                    .ok()?,
            )
            .ok()?;
        let plain = std::io::BufReader::new(
            flate2::read::GzDecoder::new(&zipped[..]).take(LARGEST_RELEASE),
        );
        serde_json::from_reader(plain).ok().filter(Value::is_object)
    };
    decode().ok_or_else(|| {
        Error::Unexpected(format!(
            "the Secret {} holds no release",
            text(&secret["metadata"]["name"])
        ))
    })
}

fn encode(release: &Value) -> String {
    let mut zipper = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    let zipped = zipper
        .write_all(release.to_string().as_bytes())
        .and_then(|()| zipper.finish());
    BASE64_STANDARD.encode(BASE64_STANDARD.encode(zipped.expect("memory takes any write")))
}
