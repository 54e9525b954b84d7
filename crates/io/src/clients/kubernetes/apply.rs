//! Server-side apply, and its dry-run to tell whether an object has drifted.

pub(super) mod effects;

use kube::api::{DeleteParams, GetParams, Patch, PatchParams, PostParams};
use kube::core::Request;
use kube::error::DiscoveryError;
use serde_json::{Value, json};

use super::objects::{items, text};
use super::{Error, Server, ignore_not_found, ignored_fields, ownership, readiness, refusals};
use kedge_model::{DiffResult, Ignore, LiveObject, Manifest, Mismatch, ObjectId};

pub(super) const OWN_PREFIX: &str = "kedge-";
/// A controller may write an object between the read and the dry-run.
const COMPARISONS: usize = 5;

/// In whose name an object is applied.
#[derive(Clone, Copy)]
pub enum Manager<'a> {
    Helm,
    /// One name each, so that components can share a namespace.
    Component(&'a str),
    /// The same name, for a chart's CRDs. They get no annotation, so that one which helm has
    /// created is equal as it is.
    Crds(&'a str),
}

impl Manager<'_> {
    fn name(self) -> String {
        match self {
            Self::Helm => "helm".to_owned(),
            Self::Component(name) | Self::Crds(name) => format!("{OWN_PREFIX}{name}"),
        }
    }
}

/// What kedge needs of an object's metadata.
pub struct LiveMetadata {
    pub resource_version: String,
    pub is_namespaced: bool,
    pub terminating: bool,
    /// kedge has applied it, and no release has taken it since.
    pub is_ours: bool,
}

impl Server {
    /// None if the cluster does not serve its kind.
    pub(super) async fn api_for(&self, id: &ObjectId) -> Result<Option<(Request, bool)>, Error> {
        match ignore_not_found(self.collection(&id.api_version, &id.kind).await) {
            Err(Error::Client(kube::Error::Discovery(DiscoveryError::MissingKind(_)))) => Ok(None),
            served => Ok(served?.map(|collection| {
                (
                    collection.request(Some(&id.namespace)),
                    collection.namespaced,
                )
            })),
        }
    }

    /// False too if the cluster does not serve its kind.
    pub async fn is_namespaced(&self, id: &ObjectId) -> Result<bool, Error> {
        let api = self.api_for(id).await?;
        Ok(api.is_some_and(|(_, is_namespaced)| is_namespaced))
    }

    pub(super) async fn get(&self, id: &ObjectId) -> Result<Option<Value>, Error> {
        let Some((api, _)) = self.api_for(id).await? else {
            return Ok(None);
        };
        ignore_not_found(self.send(api.get(&id.name, &GetParams::default())?).await)
    }

    pub(super) async fn get_metadata(&self, id: &ObjectId) -> Result<Option<Value>, Error> {
        let Some((api, _)) = self.api_for(id).await? else {
            return Ok(None);
        };
        let request = api.get_metadata(&id.name, &GetParams::default())?;
        ignore_not_found(self.send(request).await)
    }

    pub async fn metadata(&self, id: &ObjectId) -> Result<Option<LiveMetadata>, Error> {
        let is_namespaced = self.is_namespaced(id).await?;
        let object = self.get_metadata(id).await?;
        Ok(object.map(|object| LiveMetadata {
            resource_version: text(&object["metadata"]["resourceVersion"]),
            is_namespaced,
            terminating: object["metadata"]["deletionTimestamp"].is_string(),
            is_ours: is_ours(&object),
        }))
    }

    pub(crate) async fn apply(
        &self,
        manifest: &Manifest,
        manager: Manager<'_>,
    ) -> Result<(), Error> {
        self.patch(manifest, manager, false).await.map(drop)
    }

    /// Where an object belongs, and its body with a namespace only if its kind has one.
    async fn request_and_body(&self, manifest: &Manifest) -> Result<(Request, Value), Error> {
        let Manifest { id, body, .. } = manifest;
        let unserved = || {
            Error::Unexpected(format!(
                "the cluster serves no {} in {}",
                id.kind, id.api_version
            ))
        };
        let (api, is_namespaced) = self.api_for(id).await?.ok_or_else(unserved)?;
        let mut body = Value::clone(body);
        json_patch::merge(
            &mut body,
            &json!({"metadata": {"namespace": is_namespaced.then_some(&id.namespace)}}),
        );
        Ok((api, body))
    }

    async fn patch(
        &self,
        manifest: &Manifest,
        manager: Manager<'_>,
        dry_run: bool,
    ) -> Result<Value, Error> {
        let id = &manifest.id;
        let (api, mut body) = self.request_and_body(manifest).await?;
        // A manager is recorded only if it sets a field, which a bare ServiceAccount does not.
        if let Manager::Component(name) = manager
            && !id.is_namespace()
        {
            json_patch::merge(
                &mut body,
                &json!({"metadata": {"annotations": {"kedge/component": name}}}),
            );
        }
        let manager = manager.name();
        let params = PatchParams {
            dry_run,
            ..PatchParams::apply(&manager).force()
        };
        let apply = async |body: &Value| {
            let request = api.patch(&id.name, &params, &Patch::Apply(body))?;
            self.send(request).await
        };
        let is_refused_for = |applied: &Result<Value, Error>, word| {
            applied.as_ref().is_err_and(|error| {
                error.is_refusal() && error.to_string().to_lowercase().contains(word)
            })
        };
        let mut applied = apply(&body).await;
        // A client-side apply takes a null for a field that is not set, and charts count on that.
        if is_refused_for(&applied, "null") {
            drop_nulls(&mut body);
            applied = apply(&body).await;
        }
        if !is_refused_for(&applied, "duplicate") {
            return applied;
        }
        // An apply merges a list by key. That fails where helm 3 let a key repeat, or a person has
        // edited one.
        let params = PatchParams {
            force: false,
            ..params
        };
        let field_manager = Some(manager);
        match ignore_not_found(
            self.send(api.patch(&id.name, &params, &Patch::Merge(&body))?)
                .await,
        )? {
            Some(merged) => Ok(merged),
            None => {
                self.send(api.create(
                    &PostParams {
                        dry_run,
                        field_manager,
                    },
                    body.to_string().into(),
                )?)
                .await
            }
        }
    }

    /// Whether Kubernetes takes an object by server-side apply just as it is written.
    pub(crate) async fn takes_server_side(&self, manifest: &Manifest) -> Result<bool, Error> {
        let (api, body) = self.request_and_body(manifest).await?;
        let params = PatchParams::apply(&Manager::Helm.name()).force().dry_run();
        let request = api.patch(&manifest.id.name, &params, &Patch::Apply(&body))?;
        match self.send(request).await {
            Err(error) if error.is_refusal() => Ok(false),
            applied => applied.map(|_| true),
        }
    }

    pub(crate) async fn delete(&self, id: &ObjectId) -> Result<(), Error> {
        let Some((api, _)) = self.api_for(id).await? else {
            return Ok(());
        };
        ignore_not_found(
            self.send(api.delete(&id.name, &DeleteParams::background())?)
                .await,
        )
        .map(drop)
    }

    /// Also gives the resource version that was compared. None if the object does not exist.
    pub async fn compare(
        &self,
        declared: &Manifest,
        manager: Manager<'_>,
        ignore: &[&Ignore],
    ) -> Result<Option<(LiveObject, String)>, Error> {
        let wanted = |live: &Value| ignored_fields::as_live(declared, live, ignore);
        self.compare_with(&declared.id, manager, wanted).await
    }

    /// `wanted` is given the live object.
    pub(super) async fn compare_with(
        &self,
        id: &ObjectId,
        manager: Manager<'_>,
        wanted: impl Fn(&Value) -> Manifest,
    ) -> Result<Option<(LiveObject, String)>, Error> {
        for _ in 0..COMPARISONS {
            let Some(live) = self.get(id).await? else {
                return Ok(None);
            };
            let wanted = wanted(&live);
            let mut leftovers = Vec::new();
            let version = &live["metadata"]["resourceVersion"];
            let diff = match self.patch(&wanted, manager, true).await {
                Ok(applied) if applied["metadata"]["resourceVersion"] != *version => continue,
                Ok(applied) => {
                    leftovers = ownership::leftovers(&applied, &manager.name());
                    match Mismatch::between(
                        &without_server_fields(live.clone()),
                        &without_server_fields(applied),
                    ) {
                        mismatches if mismatches.is_empty() => DiffResult::Equal,
                        mismatches => DiffResult::Differs(mismatches),
                    }
                }
                Err(error) if error.is_refusal() => {
                    DiffResult::Refused(refusals::reason(error, &wanted, &live).into())
                }
                Err(error) => return Err(error),
            };
            let object = LiveObject {
                unhealthy_reason: readiness::unhealthy_reason(id, &live),
                is_foreign: !is_ours(&live),
                managed_by: ownership::managed_by(&live),
                is_namespaced: live["metadata"]["namespace"].is_string(),
                leftovers,
                ..LiveObject::new(&wanted, diff)
            };
            return Ok(Some((object, text(version))));
        }
        Err(Error::Unexpected(
            "it changes faster than it can be compared".into(),
        ))
    }
}

fn is_ours(object: &Value) -> bool {
    let metadata = &object["metadata"];
    items(&metadata["managedFields"]).any(|entry| text(&entry["manager"]).starts_with(OWN_PREFIX))
        && metadata["annotations"]["meta.helm.sh/release-name"].is_null()
}

fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(map) => {
            map.retain(|_, child| !child.is_null());
            map.values_mut().for_each(drop_nulls);
        }
        Value::Array(children) => children.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// Without what the server keeps for itself.
fn without_server_fields(mut object: Value) -> Value {
    if let Some(annotations) = object
        .pointer_mut("/metadata/annotations")
        .and_then(Value::as_object_mut)
    {
        annotations.shift_remove("deprecated.daemonset.template.generation");
    }
    json_patch::merge(
        &mut object,
        &json!({"metadata": {"managedFields": null, "generation": null}, "status": null}),
    );
    object
}
