//! The components' marks: a ConfigMap each, in `kube-system`.

use std::collections::BTreeMap;

use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::core::Request;
use serde_json::{Value, json};

use super::objects::text;
use super::{Error, Server, ignore_not_found};
use kedge_base::problem::Problem;
use kedge_model::{ComponentMark, MARK_FORMAT};

const LABEL: &str = "kedge/component";

fn maps() -> Request {
    Request::new("/api/v1/namespaces/kube-system/configmaps")
}

fn map_name(component: &str) -> String {
    format!("kedge-component-{component}")
}

impl Server {
    pub async fn marks(&self) -> Result<BTreeMap<String, Result<ComponentMark, Problem>>, Error> {
        let entry = |map: &Value| {
            let name = text(&map["metadata"]["labels"][LABEL]);
            let mark = serde_json::from_str::<ComponentMark>(&text(&map["data"]["mark"])).ok();
            let mark = mark
                .filter(|mark| mark.format <= MARK_FORMAT)
                .ok_or_else(|| {
                    Problem::new("its mark is damaged, or was written by a newer kedge").hint(
                        format!(
                            "upgrade kedge, or delete the ConfigMap kube-system/{}",
                            map_name(&name)
                        ),
                    )
                });
            (map["metadata"]["name"] == map_name(&name)).then_some((name, mark))
        };
        Ok(self
            .list(maps(), ListParams::default().labels(LABEL))
            .await?
            .iter()
            .filter_map(entry)
            .collect())
    }

    pub(crate) async fn set_mark(
        &self,
        component: &str,
        mark: &ComponentMark,
    ) -> Result<(), Error> {
        let name = map_name(component);
        let data = json!({"mark": json!(mark).to_string()});
        let metadata = json!({"name": name, "labels": {LABEL: component}});
        let map =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data});
        self.send(maps().patch(
            &name,
            &PatchParams::apply("kedge").force(),
            &Patch::Apply(map),
        )?)
        .await
        .map(drop)
    }

    pub(crate) async fn delete_mark(&self, component: &str) -> Result<(), Error> {
        ignore_not_found(
            self.send(maps().delete(&map_name(component), &DeleteParams::default())?)
                .await,
        )
        .map(drop)
    }
}
