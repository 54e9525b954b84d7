//! Which live objects an install, upgrade, rollback or uninstall would touch, by helm's own rules.

use serde_json::Value;

use crate::clients::kubernetes::apply::effects::EffectsCollector;
use crate::clients::kubernetes::{Error, Server};
use kedge_model::{Contents, Effects, LiveRelease, Manifest, ReleaseName, Takeover};

const RESOURCE_POLICY: &str = "helm.sh/resource-policy";
const HOOK: &str = "helm.sh/hook";

impl Server {
    pub async fn effects_of_install(
        &self,
        name: ReleaseName<'_>,
        latest: Option<&LiveRelease>,
        new: &Contents,
        takeover: &Takeover,
    ) -> Result<Effects, Error> {
        let old = self.starting_point(name, latest).await?;
        let mut new = new.clone();
        if takeover.skips_hooks {
            new.hooks = Some(Vec::new());
        }
        let event = if old.is_some() { "upgrade" } else { "install" };
        self.effects_of_change(name, old.as_ref(), &new, event)
            .await
    }

    /// Helm starts from the last revision that was deployed, if there is one.
    pub(super) async fn starting_point(
        &self,
        name: ReleaseName<'_>,
        latest: Option<&LiveRelease>,
    ) -> Result<Option<Contents>, Error> {
        let Some(latest) = latest.filter(|latest| latest.is_installed()) else {
            return Ok(None);
        };
        Ok(Some(match latest.last_deployed() {
            Some(number) if number != latest.revision => self.contents(name, number).await?,
            _ => latest.contents.clone(),
        }))
    }

    pub async fn effects_of_rollback(
        &self,
        name: ReleaseName<'_>,
        latest: &LiveRelease,
        to: u32,
    ) -> Result<Effects, Error> {
        // Helm refuses that before it touches anything.
        if latest.history.iter().all(|(number, _)| *number != to) {
            return Ok(Effects::default());
        }
        self.effects_of_change(
            name,
            Some(&latest.contents),
            &self.contents(name, to).await?,
            "rollback",
        )
        .await
    }

    pub async fn effects_of_uninstall(
        &self,
        name: ReleaseName<'_>,
        latest: &LiveRelease,
    ) -> Result<Effects, Error> {
        let mut collector = EffectsCollector::new(self, name);
        // Here helm goes by the chart's annotation, and not by the live one.
        let is_kept = |manifest: &Manifest| {
            manifest
                .annotation(RESOURCE_POLICY)
                .is_some_and(|policy| policy.trim().eq_ignore_ascii_case("keep"))
        };
        for manifest in latest
            .contents
            .manifests
            .iter()
            .filter(|manifest| !is_kept(manifest))
        {
            if let Some(live) = collector.find(&manifest.id).await? {
                collector.delete(live).await?;
            }
        }
        run_hooks(
            &mut collector,
            Some(&latest.contents),
            &latest.contents,
            "delete",
        )
        .await?;
        collector.finish().await
    }

    async fn effects_of_change(
        &self,
        name: ReleaseName<'_>,
        old: Option<&Contents>,
        new: &Contents,
        event: &str,
    ) -> Result<Effects, Error> {
        let mut collector = EffectsCollector::new(self, name);
        let before = old.map_or(&[][..], |old| &old.manifests);
        for manifest in before {
            let stays = |is_namespaced| {
                new.manifests
                    .iter()
                    .any(|new| new.id.is(&manifest.id, is_namespaced))
            };
            // Here helm goes by the live annotation, and not by the chart's.
            if !stays(true)
                && let Some(live) = collector.find(&manifest.id).await?
                && !stays(live.is_namespaced())
                && live.annotation(RESOURCE_POLICY) != Some("keep")
            {
                // It ran before the upgrade, so deleting it would undo more than the upgrade did.
                if event == "rollback" && live.was_taken_over() {
                    collector.note_lost(&live).await?;
                }
                collector.delete(live).await?;
            }
        }
        for manifest in &new.manifests {
            let Some(live) = collector.find(&manifest.id).await? else {
                continue;
            };
            let earlier = before
                .iter()
                .find(|earlier| earlier.id.is(&manifest.id, live.is_namespaced()));
            if earlier.is_none() && !live.is_free_for(name) {
                collector.note_foreign(&live);
            }
            collector
                .write(
                    &live,
                    manifest,
                    earlier.map_or(&Value::Null, |earlier| &earlier.body),
                )
                .await?;
        }
        run_hooks(&mut collector, old, new, event).await?;
        collector.finish().await
    }
}

/// Helm asks nobody whose an object is before it replaces it with a hook.
async fn run_hooks(
    collector: &mut EffectsCollector<'_>,
    old: Option<&Contents>,
    new: &Contents,
    event: &str,
) -> Result<(), Error> {
    let hooks = new.hooks.as_ref().ok_or(Error::Unexpected(
        "the release's manifest has an unreadable hook".into(),
    ))?;
    for hook in hooks.iter().filter(|hook| is_due(hook, event)) {
        let Some(live) = collector.find(&hook.id).await? else {
            continue;
        };
        // A hook names no release. One that an uninstall left behind is no loss, but a CRD may be
        // another chart's.
        let mut earlier = old.iter().flat_map(|old| old.hooks.iter().flatten());
        let is_own_hook = live.annotation(HOOK).is_some()
            && (!hook.id.is_crd() || earlier.any(|earlier| earlier.id.is(&hook.id, false)));
        if !is_own_hook && live.release() != Some(collector.release) {
            collector.note_foreign(&live);
        }
        // Every delete policy deletes, as does having none, and only CRDs are spared.
        if !hook.id.is_crd() {
            collector.delete(live).await?;
        }
    }
    Ok(())
}

/// `event` is without its `pre-` or `post-`.
pub(super) fn is_due(hook: &Manifest, event: &str) -> bool {
    let events = hook.annotation(HOOK).unwrap_or_default().to_lowercase();
    events.split(',').any(|due| {
        due.trim()
            .split_once('-')
            .is_some_and(|(_, due)| due == event)
    })
}
