//! A live CRD's digest, and whether it came with a release.

use serde_json::Value;

use super::apply::OWN_PREFIX;
use super::objects::{items, text};
use super::{Error, Server};
use kedge_model::{Manifest, ObjectId, ReleaseName, crd_covers, digest};

impl Server {
    /// With the resource version that it is of. Whoever edits a field of kedge's takes it from
    /// kedge, so the list of those fields stands for the labels and annotations.
    pub async fn crd_digest(&self, id: &ObjectId) -> Result<Option<(String, String)>, Error> {
        let Some(mut crd) = self.get(id).await? else {
            return Ok(None);
        };
        if let Some(Value::Object(client)) =
            crd.pointer_mut("/spec/conversion/webhook/clientConfig")
        {
            client.shift_remove("caBundle");
        }
        let own = items(&crd["metadata"]["managedFields"])
            .filter(|entry| text(&entry["manager"]).starts_with(OWN_PREFIX))
            .map(|entry| &entry["fieldsV1"]);
        let parts = [&crd["spec"]].into_iter().chain(own).map(Value::to_string);
        Ok(Some((
            text(&crd["metadata"]["resourceVersion"]),
            digest(parts),
        )))
    }

    /// Helm does not note which release it has created a CRD for. It counts as this one's if it has
    /// no version or field that this release's chart does not have, or once had.
    pub async fn is_crd_of(
        &self,
        release: ReleaseName<'_>,
        wanted: &Manifest,
    ) -> Result<bool, Error> {
        let Some(live) = self.get(&wanted.id).await? else {
            return Ok(false);
        };
        if crd_covers(&wanted.body, &live) {
            return Ok(true);
        }
        for revision in self.revisions(release.namespace, release.name).await? {
            let stored = self.stored_crds(release, revision.number).await?;
            let mut same = stored.iter().filter(|crd| crd.id.is(&wanted.id, false));
            if same.any(|crd| crd_covers(&crd.body, &live)) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
