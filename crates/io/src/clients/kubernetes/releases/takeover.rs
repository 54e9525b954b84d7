//! The objects of a chart that exist before helm has made them.

use super::operations::is_due;
use crate::clients::kubernetes::ownership::{self, Heir};
use crate::clients::kubernetes::{Error, Manager, Server, refusals};
use kedge_model::{Contents, DiffResult, LiveObject, LiveRelease, Manifest, ReleaseName, Takeover};

impl Server {
    pub async fn takeover(
        &self,
        name: ReleaseName<'_>,
        latest: Option<&LiveRelease>,
        new: &Contents,
    ) -> Result<Takeover, Error> {
        let old = self.starting_point(name, latest).await?;
        let before = old.as_ref().map_or(&[][..], |old| &old.manifests);
        let mut takeover = Takeover::default();
        let mut was_applied_by_others = false;
        for manifest in &new.manifests {
            let Some(live) = self.get_metadata(&manifest.id).await? else {
                continue;
            };
            let is_own = ownership::belongs_to(&live, Heir::Release(name));
            was_applied_by_others |=
                !manifest.id.is_namespace() && (!is_own || ownership::was_taken_over(&live));
            let is_namespaced = live["metadata"]["namespace"].is_string();
            let is_released = before
                .iter()
                .any(|it| it.id.is(&manifest.id, is_namespaced));
            takeover.objects.extend(if is_own && is_released {
                self.refused_crd(manifest).await?
            } else {
                self.compare_with_chart(manifest).await?
            });
        }
        let is_first = old.is_none() || latest.and_then(LiveRelease::last_deployed).is_none();
        if is_first && was_applied_by_others {
            let event = if old.is_some() { "upgrade" } else { "install" };
            for hook in new.hooks.iter().flatten().filter(|it| is_due(it, event)) {
                takeover.skips_hooks |= self.get_metadata(&hook.id).await?.is_some();
            }
        }
        Ok(takeover)
    }

    /// Helm ignores no field. The marks of ownership are no news, so they are left out.
    async fn compare_with_chart(&self, manifest: &Manifest) -> Result<Option<LiveObject>, Error> {
        let compared = self.compare_with(&manifest.id, Manager::Helm, |_| manifest.clone());
        let Some((mut object, _)) = compared.await? else {
            return Ok(None);
        };
        if let DiffResult::Differs(mismatches) = &mut object.diff {
            mismatches.retain(|mismatch| !ownership::is_ownership(&mismatch.path));
            if mismatches.is_empty() {
                object.diff = DiffResult::Equal;
            }
        }
        Ok(Some(object))
    }

    /// A CRD among the templates that drops a stored version, at which helm would fail half way.
    async fn refused_crd(&self, manifest: &Manifest) -> Result<Option<LiveObject>, Error> {
        if !manifest.id.is_crd() {
            return Ok(None);
        }
        let live = self.get(&manifest.id).await?.unwrap_or_default();
        let reason = refusals::dropped_version(manifest, &live);
        Ok(reason.map(|reason| LiveObject::new(manifest, DiffResult::Refused(reason.into()))))
    }
}
