//! Objects of any kind.

mod capabilities;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use kube::api::ListParams;
use kube::core::{ApiResource, DynamicObject, GroupVersion, Request, Resource};
use kube::discovery::{self, Scope};
use serde_json::Value;

use super::{Error, Server, ignore_not_found};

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
