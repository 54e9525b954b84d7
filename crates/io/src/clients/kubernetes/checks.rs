//! The user's checks on objects.

use kube::api::{GetParams, ListParams};
use serde_json::Value;

use super::objects::{condition_holds, text};
use super::{Error, Server, ignore_not_found};
use kedge_base::problem::Problem;
use kedge_model::{Check, Test};

pub enum CheckResult {
    Passes,
    /// It is optional, and so passes.
    MatchesNothing,
    /// With what was found.
    Fails(String),
}

impl Server {
    /// What cannot be read does not pass.
    pub async fn run_check(&self, check: &Check) -> CheckResult {
        let mut objects = match self.checked_objects(check).await {
            Ok(objects) => objects,
            Err(error) => return CheckResult::Fails(Problem::from(error).message),
        };
        let listed = objects.len();
        let counts = |object: &Value| {
            check
                .filter
                .iter()
                .all(|(path, value)| field(object, path) == *value)
        };
        objects.retain(counts);
        match (objects.len(), listed) {
            (0, _) if check.is_optional => CheckResult::MatchesNothing,
            (0, 0) => CheckResult::Fails("there is no such object".into()),
            (0, _) => CheckResult::Fails(format!("`where` matches none of {listed} objects")),
            _ => {
                let failure = objects.iter().find_map(|it| failure(&check.test, it));
                failure.map_or(CheckResult::Passes, CheckResult::Fails)
            }
        }
    }

    async fn checked_objects(&self, check: &Check) -> Result<Vec<Value>, Error> {
        let collection = self.collection(&check.api_version, &check.kind).await?;
        let Some(name) = &check.name else {
            let params = ListParams {
                label_selector: check.labels.clone(),
                ..ListParams::default()
            };
            let request = collection.request(check.namespace.as_deref());
            return self.list(request, params).await;
        };
        let request = collection.request(check.namespace.as_deref().or(Some("default")));
        let found = self.send(request.get(name, &GetParams::default())?).await;
        Ok(Vec::from_iter(ignore_not_found(found)?))
    }
}

fn field(object: &Value, path: &str) -> String {
    text(path.split('.').fold(object, |value, key| &value[key]))
}

fn failure(test: &Test, object: &Value) -> Option<String> {
    let name = text(&object["metadata"]["name"]);
    match test {
        Test::Condition(condition) => {
            (!condition_holds(object, condition)).then(|| format!("{name} is not {condition}"))
        }
        Test::Field { path, equals } => {
            let found = field(object, path);
            (found != *equals).then(|| format!("{path} of {name} is `{found}`, not `{equals}`"))
        }
    }
}
