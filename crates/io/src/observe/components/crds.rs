//! A chart's CRDs. While they are as the mark has recorded them, the chart is not needed.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Equal, Reader};
use crate::clients::helm::Render;
use crate::clients::kubernetes::{Error, Manager};
use kedge_model::{
    Component, Contents, CrdPolicy, CrdRecord, DiffResult, LiveComponent, LiveCrds, LiveObject,
    ManagedBy, Manifest, ObjectId, Origin, RecordedCrd, Release, ReleaseName,
};

#[derive(Default)]
pub struct Cache {
    /// Each with the resource version that it is of.
    digests: BTreeMap<ObjectId, (String, String)>,
    equal: Equal,
}

impl Reader<'_> {
    /// Whether the CRDs of the installed release can be judged only by fetching its chart.
    pub async fn needs_chart_for_crds(
        &self,
        live: &mut LiveComponent,
        cache: &mut Cache,
    ) -> Result<bool, Error> {
        let Some((component, release)) = self.with_crds() else {
            return Ok(false);
        };
        let installed = live.release.as_ref();
        let Some(installed) = installed.filter(|it| release.is_met_by(it, &self.cluster.site))
        else {
            return Ok(false);
        };
        let Some(record) = self.mark.and_then(|mark| mark.crds.as_ref()) else {
            return Ok(installed.may_have_crds || has_subcharts_in_git(release));
        };
        if record.inputs != self.crd_inputs(component, release) {
            return Ok(true);
        }
        for RecordedCrd { id, digest } in &record.objects {
            let now = self.crd_digest(id, cache).await?;
            if now.is_none() || (digest.is_some() && *digest != now) {
                return Ok(true);
            }
        }
        live.crds.record = Some(record.clone());
        Ok(false)
    }

    pub async fn compare_crds(
        &self,
        live: &LiveComponent,
        render: &Render,
        cache: &mut Cache,
    ) -> Result<LiveCrds, Error> {
        let Some((component, release)) = self.with_crds() else {
            return Ok(LiveCrds::default());
        };
        let name = ReleaseName {
            namespace: &component.namespace,
            name: self.name,
        };
        let installed = live.release.as_ref().filter(|it| it.is_installed());
        let old = installed.map(|installed| &installed.contents);
        let new = render.contents.as_ref().or(old);
        let mut manifests = Vec::new();
        let mut digests = Vec::new();
        for manifest in &render.crds {
            let leaves_templates = holds(old, &manifest.id) && !holds(new, &manifest.id);
            manifests.push(to_apply(manifest, leaves_templates));
            // First, so that an edit during the comparison cannot be recorded as right.
            digests.push(self.crd_digest(&manifest.id, cache).await?);
        }
        let mut equal = Equal::new();
        let mut objects = self
            .compare_all(
                &manifests,
                Manager::Crds(self.name),
                &cache.equal,
                &mut equal,
            )
            .await;
        cache.equal = equal;

        let mut record = CrdRecord {
            inputs: self.crd_inputs(component, release),
            objects: Vec::new(),
        };
        for (object, digest) in objects.iter_mut().zip(digests) {
            let is_updated = self.updates(component, object) && !holds(new, &object.wanted.id);
            if !is_updated && object.differs() {
                object.diff = DiffResult::Equal;
            }
            let is_own = match &object.managed_by {
                _ if !is_updated || matches!(object.diff, DiffResult::Missing) => true,
                ManagedBy::FieldManager(manager) if manager == "helm" && installed.is_some() => {
                    !object.differs() || self.server.is_crd_of(name, &object.wanted).await?
                }
                other => other.is_component(self.name) || other.is_release(name),
            };
            object.is_foreign = !is_own;
            record.objects.push(RecordedCrd {
                id: object.wanted.id.clone(),
                digest: digest.filter(|_| is_updated),
            });
        }
        Ok(LiveCrds {
            objects,
            record: Some(record),
            unread: None,
        })
    }

    fn with_crds(&self) -> Option<(&Component, &Release)> {
        let component = self.component.filter(|it| it.crds != CrdPolicy::Skip)?;
        Some((component, component.release.as_ref()?))
    }

    fn crd_inputs(&self, component: &Component, release: &Release) -> String {
        let mut parts = vec![release.inputs.clone(), component.crds.to_string()];
        for rule in &component.ignore {
            let crd = "CustomResourceDefinition";
            if rule
                .kind
                .as_ref()
                .is_none_or(|it| it.eq_ignore_ascii_case(crd))
            {
                parts.push(rule.name.clone().unwrap_or_default());
                parts.extend(rule.fields.iter().map(ToString::to_string));
            }
        }
        let parts = parts.iter().map(String::as_str);
        self.cluster.bundle.salted_digest(parts)
    }

    /// Two components that both updated a CRD would undo each other for ever, so it stays with the
    /// one that has it.
    fn updates(&self, component: &Component, object: &LiveObject) -> bool {
        let id = &object.wanted.id;
        let is_others = |other: &Component| {
            let has_it = match &object.managed_by {
                ManagedBy::Component(name) => {
                    *name == other.name && other.crds == CrdPolicy::Upgrade
                }
                ManagedBy::Release { name, namespace } => {
                    (name, namespace) == (&other.name, &other.namespace)
                }
                _ => false,
            };
            (has_it && other.name != component.name)
                || other.manifests().any(|it| it.id.is(id, false))
        };
        let mut rules = component.ignore.iter();
        component.crds == CrdPolicy::Upgrade
            && id.is_crd()
            && !rules.any(|rule| rule.fields.is_empty() && rule.covers(id))
            && !self.cluster.components.iter().any(is_others)
    }

    /// None if it does not exist.
    async fn crd_digest(&self, id: &ObjectId, cache: &mut Cache) -> Result<Option<String>, Error> {
        if let Some((version, digest)) = cache.digests.get(id)
            && let Some(live) = self.server.metadata(id).await?
            && live.resource_version == *version
        {
            return Ok(Some(digest.clone()));
        }
        let Some((version, digest)) = self.server.crd_digest(id).await? else {
            return Ok(None);
        };
        cache.digests.insert(id.clone(), (version, digest.clone()));
        Ok(Some(digest))
    }
}

fn holds(contents: Option<&Contents>, id: &ObjectId) -> bool {
    contents.is_some_and(|contents| contents.manifests.iter().any(|it| it.id.is(id, false)))
}

/// A chart need not list them as dependencies.
fn has_subcharts_in_git(release: &Release) -> bool {
    matches!(&release.chart.origin, Origin::Git { files, .. }
        if files.keys().any(|path| path.starts_with("charts/")))
}

/// Without the empty status that generators write. Helm would delete a CRD that moves from the
/// templates to `crds/`, unless it is told to keep it.
fn to_apply(manifest: &Manifest, leaves_templates: bool) -> Manifest {
    let mut body = Value::clone(&manifest.body);
    let generated = json!({"metadata": {"creationTimestamp": null}, "status": null});
    json_patch::merge(&mut body, &generated);
    if leaves_templates {
        let keep = json!({"metadata": {"annotations": {"helm.sh/resource-policy": "keep"}}});
        json_patch::merge(&mut body, &keep);
    }
    Manifest {
        body: body.into(),
        ..manifest.clone()
    }
}
