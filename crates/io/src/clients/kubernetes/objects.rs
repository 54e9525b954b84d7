//! Objects of any kind, and the user's checks on them.

mod capabilities;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use kube::api::{GetParams, ListParams};
use kube::core::{ApiResource, DynamicObject, GroupVersion, Request, Resource};
use kube::discovery::{self, Scope};
use serde_json::Value;

use super::{Error, Server, ignore_not_found};
use kedge_base::problem::Problem;
use kedge_model::{Check, Test};

/// The kinds that have been looked up, by API version and name.
pub(super) type Collections = Arc<Mutex<BTreeMap<(String, String), Collection>>>;

/// Where the objects of one kind are served.
#[derive(Clone)]
pub(super) struct Collection {
    pub resource: ApiResource,
    pub namespaced: bool,
}

impl Collection {
    pub fn request(&self, namespace: Option<&str>) -> Request {
        let namespace = if self.namespaced { namespace } else { None };
        Request::new(DynamicObject::url_path(&self.resource, namespace))
    }
}

impl Server {
    pub(super) async fn send(&self, request: http::Request<Vec<u8>>) -> Result<Value, Error> {
        Ok(self.client.request(request).await?)
    }

    pub(super) async fn list(
        &self,
        request: Request,
        params: ListParams,
    ) -> Result<Vec<Value>, Error> {
        self.items(request.list(&params)?).await
    }

    pub(super) async fn items(&self, request: http::Request<Vec<u8>>) -> Result<Vec<Value>, Error> {
        match self.send(request).await?.get_mut("items").map(Value::take) {
            Some(Value::Array(items)) => Ok(items),
            Some(Value::Null) => Ok(Vec::new()),
            _ => Err(Error::Unexpected("the reply is not a list".into())),
        }
    }

    pub(super) async fn collection(
        &self,
        api_version: &str,
        kind: &str,
    ) -> Result<Collection, Error> {
        let key = (api_version.to_owned(), kind.to_owned());
        let known = || self.collections.lock().expect("no holder panics");
        if let Some(collection) = known().get(&key) {
            return Ok(collection.clone());
        }
        let version: GroupVersion = api_version
            .parse()
            .map_err(|_| Error::Unexpected(format!("`{api_version}` is not an apiVersion")))?;
        let (resource, capabilities) =
            discovery::pinned_kind(&self.client, &version.with_kind(kind)).await?;
        let collection = Collection {
            resource,
            namespaced: capabilities.scope == Scope::Namespaced,
        };
        Ok(known().entry(key).or_insert(collection).clone())
    }

    /// `api` is `resource.version.group`.
    pub async fn has_objects_of(&self, api: &str) -> Result<bool, Error> {
        let [resource, version, group] = api.splitn(3, '.').collect::<Vec<_>>()[..] else {
            return Ok(false);
        };
        let request = Request::new(format!("/apis/{group}/{version}/{resource}"));
        let objects = ignore_not_found(self.list(request, ListParams::default().limit(1)).await)?;
        Ok(objects.is_some_and(|objects| !objects.is_empty()))
    }

    /// Why a check fails, if it does. What cannot be read does not pass.
    pub async fn check_failure(&self, check: &Check) -> Option<String> {
        let objects = match self.checked_objects(check).await {
            Ok(objects) if objects.is_empty() => return Some("there is no such object".into()),
            Ok(objects) => objects,
            Err(error) => return Some(Problem::from(error).message),
        };
        objects.iter().find_map(|object| {
            let name = text(&object["metadata"]["name"]);
            match &check.test {
                Test::Condition(condition) => (!condition_holds(object, condition))
                    .then(|| format!("{name} is not {condition}")),
                Test::Field { path, equals } => {
                    let found = text(path.split('.').fold(object, |value, key| &value[key]));
                    (found != *equals)
                        .then(|| format!("{path} of {name} is `{found}`, not `{equals}`"))
                }
            }
        })
    }

    async fn checked_objects(&self, check: &Check) -> Result<Vec<Value>, Error> {
        let collection = self.collection(&check.api_version, &check.kind).await?;
        match &check.name {
            Some(name) => {
                let request = collection.request(check.namespace.as_deref().or(Some("default")));
                Ok(Vec::from_iter(ignore_not_found(
                    self.send(request.get(name, &GetParams::default())?).await,
                )?))
            }
            None => {
                self.list(
                    collection.request(check.namespace.as_deref()),
                    ListParams::default(),
                )
                .await
            }
        }
    }
}

pub(super) fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Bool(_) | Value::Number(_) => value.to_string(),
        _ => String::new(),
    }
}

pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(super) fn condition_holds(object: &Value, condition: &str) -> bool {
    items(&object["status"]["conditions"])
        .any(|entry| entry["type"] == condition && entry["status"] == "True")
}
