//! Reading and writing objects of any kind.

use std::sync::Arc;

use http::{Method, StatusCode};
use serde_json::{Value, json};

use super::failure::Failure;
use super::{Answer, Request};
use crate::kubernetes::budget::{self, Refusal};
use crate::kubernetes::fields::{self, Conflict, Manager, Owners};
use crate::kubernetes::object::Object;
use crate::kubernetes::selector::Selector;
use crate::kubernetes::store::Store;
use crate::kubernetes::types::ResourceType;
use kedge_base::yaml;

/// What a path names. Parts that it leaves out are empty.
pub struct Target<'a> {
    kind: ResourceType,
    namespace: &'a str,
    name: &'a str,
    subresource: &'a str,
}

impl<'a> Target<'a> {
    pub fn of(store: &Store, path: &'a [String]) -> Result<Self, Failure> {
        let path: Vec<_> = path.iter().map(String::as_str).collect();
        let (api_version, rest) = match &path[..] {
            ["api", version, rest @ ..] => ((*version).to_owned(), rest),
            ["apis", group, version, rest @ ..] => (format!("{group}/{version}"), rest),
            _ => return Err(Failure::no_such_path()),
        };
        let (namespace, rest) = match rest {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            _ => ("", rest),
        };
        let [plural, name, subresource] =
            [0, 1, 2].map(|index| rest.get(index).copied().unwrap_or_default());
        let kind = store
            .types()
            .find(|kind| kind.plural == plural && kind.api_version == api_version)
            .filter(|kind| {
                let placed = if namespace.is_empty() {
                    !kind.namespaced || name.is_empty()
                } else {
                    kind.namespaced
                };
                placed
                    && rest.len() <= 3
                    && matches!(
                        (plural, subresource),
                        (_, "" | "status") | ("pods", "eviction")
                    )
            });
        Ok(Self {
            kind: kind.ok_or_else(Failure::no_such_path)?.clone(),
            namespace,
            name,
            subresource,
        })
    }

    pub fn read(&self, store: &Store, request: &Request) -> Answer {
        if matches!(request.option("watch"), "true" | "1") || self.subresource == "eviction" {
            return Err(Failure::not_allowed());
        }
        if !self.name.is_empty() {
            return Ok((StatusCode::OK, self.find(store)?.text().to_owned()));
        }
        let selector = Selector::parse(
            request.option("labelSelector"),
            request.option("fieldSelector"),
            &self.kind.kind,
        );
        let selector = selector.map_err(Failure::bad_request)?;
        let objects = store.all(&self.kind.resource());
        let objects = objects
            .filter(|object| self.namespace.is_empty() || object.namespace == self.namespace);
        let items: Vec<_> = objects
            .filter(|object| selector.matches(&object.json))
            .map(|object| object.text())
            .collect();
        let kind = json!(format!("{}List", self.kind.kind));
        let api_version = json!(self.kind.api_version);
        let revision = store.revision;
        let items = items.join(",");
        let metadata = format!(r#"{{"resourceVersion":"{revision}"}}"#);
        Ok((
            StatusCode::OK,
            format!(
                r#"{{"kind":{kind},"apiVersion":{api_version},"metadata":{metadata},"items":[{items}]}}"#
            ),
        ))
    }

    pub fn write(&self, store: &mut Store, request: &Request) -> Answer {
        match (request.method, self.name.is_empty(), self.subresource) {
            (&Method::POST, true, _) => self.create(store, request),
            (&Method::POST, false, "eviction") => self.evict(store, request),
            (&Method::DELETE, false, "") => self.delete(store, request),
            (&Method::PATCH, false, "")
                if request.content_type == "application/apply-patch+yaml" =>
            {
                self.apply(store, request)
            }
            (&Method::PATCH | &Method::PUT, false, "" | "status") => self.update(store, request),
            _ => Err(Failure::not_allowed()),
        }
    }

    fn find(&self, store: &Store) -> Result<Arc<Object>, Failure> {
        let resource = self.kind.resource();
        store
            .get(&resource, self.namespace, self.name)
            .cloned()
            .ok_or_else(|| Failure::not_found(&resource, self.name))
    }

    fn create(&self, store: &mut Store, request: &Request) -> Answer {
        let object = body(request)?;
        let name = self.kind.place_of(&object).1.to_owned();
        let target = Target {
            kind: self.kind.clone(),
            name: &name,
            ..*self
        };
        if name.is_empty() {
            return Err(Failure::new(
                422,
                "Invalid",
                "metadata.name: Required value",
            ));
        } else if target.find(store).is_ok() {
            return Err(Failure::new(
                409,
                "AlreadyExists",
                format!("{} {name:?} already exists", self.kind.resource()),
            ));
        }
        let mut owners = Owners::new();
        fields::update(
            &Value::Null,
            &object,
            &mut owners,
            &Manager::updating(request.option("fieldManager")),
        );
        target.save(store, object, owners, request)
    }

    fn update(&self, store: &mut Store, request: &Request) -> Answer {
        let old = self.find(store)?;
        let mut object = old.json.clone();
        match request.content_type {
            _ if request.method == Method::PUT => object = body(request)?,
            // The two differ only in how they merge lists.
            "application/merge-patch+json" | "application/strategic-merge-patch+json" => {
                json_patch::merge(&mut object, &body(request)?);
            }
            "application/json-patch+json" => {
                let patch: json_patch::Patch =
                    serde_json::from_slice(request.body).map_err(Failure::bad_request)?;
                json_patch::patch(&mut object, &patch)
                    .map_err(|error| Failure::new(422, "Invalid", error.to_string()))?;
            }
            other => return Err(unsupported(other)),
        }
        let mut owners = old.owners.clone();
        fields::update(
            &old.json,
            &object,
            &mut owners,
            &Manager::updating(request.option("fieldManager")),
        );
        self.save(store, object, owners, request)
    }

    fn apply(&self, store: &mut Store, request: &Request) -> Answer {
        let intent = body(request)?;
        let manager = request.option("fieldManager");
        if manager.is_empty() {
            return Err(Failure::new(
                422,
                "Invalid",
                "fieldManager: Required value: is required for apply patch",
            ));
        } else if !intent["apiVersion"].is_string() || !intent["kind"].is_string() {
            return Err(Failure::bad_request(
                "invalid object type: an applied object needs apiVersion and kind",
            ));
        }
        let (mut object, mut owners) = self
            .find(store)
            .map(|old| (old.json.clone(), old.owners.clone()))
            .unwrap_or_default();
        let force = request.option("force") == "true";
        fields::apply(&mut object, &mut owners, Manager::applying(manager), intent, force).map_err(|conflict| {
            let Conflict { manager, field } = conflict;
            let cause = json!({"reason": "FieldManagerConflict", "message": format!("conflict with {manager:?}"), "field": field});
            Failure::new(409, "Conflict", format!("Apply failed with 1 conflict: conflict with {manager:?}: {field}"))
                .with(json!({"causes": [cause]}))
        })?;
        self.save(store, object, owners, request)
    }

    fn save(
        &self,
        store: &mut Store,
        mut object: Value,
        owners: Owners,
        request: &Request,
    ) -> Answer {
        let differs = |given: &Value, wanted: &str| !given.is_null() && given != wanted;
        let metadata = &object["metadata"];
        if metadata["name"] != self.name
            || self.kind.namespaced && differs(&metadata["namespace"], self.namespace)
        {
            return Err(Failure::bad_request(
                "the name or namespace of the object does not match that on the URL",
            ));
        } else if differs(&object["kind"], &self.kind.kind) {
            return Err(Failure::bad_request(
                "the kind of the object does not match that on the URL",
            ));
        } else if let Some(why) = invalid_metadata(metadata) {
            return Err(Failure::new(
                422,
                "Invalid",
                format!("{} {:?} is invalid: {why}", self.kind.kind, self.name),
            ));
        } else if self.kind.namespaced && store.get("namespaces", "", self.namespace).is_none() {
            return Err(Failure::not_found("namespaces", self.namespace));
        }
        let old = self.find(store).ok();
        if let Some(old) = &old {
            self.check_preconditions(old, metadata)?;
        }
        // The status is written only through its subresource, which writes nothing else.
        let given = object
            .as_object_mut()
            .and_then(|object| object.shift_remove("status"));
        let status = match &old {
            Some(old) if self.subresource == "status" => {
                object = old.json.clone();
                given
            }
            Some(old) => old.json.get("status").cloned(),
            None => (self.kind.kind == "Pod").then(|| json!({"phase": "Pending"})),
        };
        let identity = json!({"apiVersion": self.kind.api_version, "kind": self.kind.kind, "metadata": {"namespace": self.namespace, "managedFields": null}});
        json_patch::merge(&mut object, &identity);
        if let Some(status) = status {
            object["status"] = status;
        }
        if self.kind.kind == "Node" && object["spec"]["unschedulable"] == false {
            json_patch::merge(&mut object, &json!({"spec": {"unschedulable": null}}));
        }
        let mut saved = store.put_owned(&self.kind, object, owners, request.now);
        // Only etcd gives out resource versions, and a dry-run never reaches it.
        if !request.writes() {
            let version = old
                .as_ref()
                .map(|old| &old.json["metadata"]["resourceVersion"]);
            let mut unsaved = saved.json.clone();
            json_patch::merge(
                &mut unsaved,
                &json!({"metadata": {"resourceVersion": version}}),
            );
            saved = Arc::new(Object::new(unsaved, saved.owners.clone()));
        }
        Ok((
            if old.is_some() {
                StatusCode::OK
            } else {
                StatusCode::CREATED
            },
            saved.text().to_owned(),
        ))
    }

    fn check_preconditions(&self, object: &Object, given: &Value) -> Result<(), Failure> {
        let fails = |key| {
            given[key]
                .as_str()
                .is_some_and(|given| !given.is_empty() && object.json["metadata"][key] != given)
        };
        let why = if fails("uid") {
            "Precondition failed: the UID in the precondition is not the UID in the object"
        } else if fails("resourceVersion") {
            "the object has been modified; please apply your changes to the latest version and try again"
        } else {
            return Ok(());
        };
        let message = format!(
            "Operation cannot be fulfilled on {} {:?}: {why}",
            self.kind.resource(),
            self.name
        );
        Err(Failure::new(409, "Conflict", message))
    }

    fn delete(&self, store: &mut Store, request: &Request) -> Answer {
        let object = self.find(store)?;
        let options = if request.body.is_empty() {
            Value::Null
        } else {
            body(request)?
        };
        self.check_preconditions(&object, &options["preconditions"])?;
        let at_once =
            options["gracePeriodSeconds"] == 0 || request.option("gracePeriodSeconds") == "0";
        if self.kind.kind == "Pod" && !at_once {
            store.terminate(&object, request.now);
            return Ok((
                StatusCode::OK,
                self.find(store).unwrap_or(object).text().to_owned(),
            ));
        }
        store.remove(&self.kind.resource(), self.namespace, self.name);
        Ok(success(StatusCode::OK))
    }

    fn evict(&self, store: &mut Store, request: &Request) -> Answer {
        let eviction = body(request)?;
        if eviction["metadata"]["name"] != self.name {
            return Err(Failure::bad_request(
                "name in URL does not match name in Eviction object",
            ));
        }
        let pod = self.find(store)?;
        budget::allows_eviction(store, &pod).map_err(|refusal| match refusal {
            Refusal::Exhausted { budget, needs, has } => {
                let cause =
                    format!("The disruption budget {budget} needs {needs} healthy pods and has {has} currently");
                Failure::new(
                    429,
                    "TooManyRequests",
                    "Cannot evict pod as it would violate the pod's disruption budget.",
                )
                .with(json!({"causes": [{"reason": "DisruptionBudget", "message": cause}]}))
            }
            Refusal::SeveralBudgets => Failure::new(
                500,
                "",
                "This pod has more than one PodDisruptionBudget, which the eviction subresource does not support.",
            ),
        })?;
        self.check_preconditions(&pod, &eviction["deleteOptions"]["preconditions"])?;
        store.terminate(&pod, request.now);
        Ok(success(StatusCode::CREATED))
    }
}

fn body(request: &Request) -> Result<Value, Failure> {
    let object: Value = match serde_json::from_slice(request.body) {
        Ok(object) => object,
        Err(_) if request.content_type.ends_with("yaml") => {
            let text = std::str::from_utf8(request.body).map_err(Failure::bad_request)?;
            yaml::documents(text)
                .map_err(Failure::bad_request)?
                .first()
                .map(yaml::Node::expose_json)
                .unwrap_or_default()
        }
        Err(error) if request.content_type.ends_with("json") => {
            return Err(Failure::bad_request(error));
        }
        Err(_) => return Err(unsupported(request.content_type)),
    };
    if object.is_object() {
        Ok(object)
    } else {
        Err(Failure::bad_request("the body is not an object"))
    }
}

fn invalid_metadata(metadata: &Value) -> Option<String> {
    let is_word = |text: &str| {
        text.len() <= 63
            && text
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
            && text.trim_matches(['-', '_', '.']) == text
    };
    ["labels", "annotations"].into_iter().find_map(|field| {
        let (key, _) = metadata[field].as_object()?.iter().find(|(key, value)| {
            let name = key.split_once('/').map_or(key.as_str(), |(_, name)| name);
            name.is_empty()
                || !is_word(name)
                || !value
                    .as_str()
                    .is_some_and(|value| field != "labels" || is_word(value))
        })?;
        Some(format!("metadata.{field}: Invalid value at {key:?}"))
    })
}

fn unsupported(content_type: &str) -> Failure {
    Failure::new(
        415,
        "UnsupportedMediaType",
        format!("the body of the request was in an unknown format: {content_type}"),
    )
}

fn success(code: StatusCode) -> (StatusCode, String) {
    (
        code,
        json!({"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Success", "code": code.as_u16()})
            .to_string(),
    )
}
