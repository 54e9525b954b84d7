//! Components in a world: one of plain objects, and one with a chart.

use kedge_model::{
    Contents, DiffResult, Effects, Forecast, LiveComponent, LiveObject, LiveRelease, ReleaseMark,
    ReleaseStatus,
};
use serde_json::json;

use crate::world::World;

impl World {
    pub fn component(&mut self, name: &str) -> &mut LiveComponent {
        self.observed
            .components
            .entry(name.into())
            .or_insert_with(|| Ok(LiveComponent::default()))
            .as_mut()
            .unwrap()
    }

    /// Git has changed the Deployment of the component `web`.
    pub fn change_deployment(&mut self) {
        self.commit_files(json!({
            "clusters/demo.yaml": {"components": ["web"]},
            "k8s/web/component.yaml": {"manifests": {"before": ["k8s/web/app.yaml"]}},
            "k8s/web/app.yaml": {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}},
        }));
        let manifests = self.desired.clusters["demo"].components[0].manifests();
        let early = manifests
            .map(|manifest| LiveObject::new(manifest, DiffResult::Differs(Vec::new())))
            .collect();
        self.component("web").early = early;
    }

    /// Git has a newer version of the chart of the component `web`, which runs at revision 1.
    pub fn upgrade_chart(&mut self) {
        self.commit_files(json!({
            "clusters/demo.yaml": {"components": ["web"]},
            "k8s/web/component.yaml": {"chart": "web", "repository": "https://charts.example"},
            "k8s/web/version": "2.0.0",
        }));
        self.component("web").forecast = Forecast::Known(Effects::default());
        self.set_revision(1, ReleaseStatus::Deployed);
    }

    pub fn set_revision(&mut self, revision: u32, status: ReleaseStatus) {
        let mut history = self
            .component("web")
            .release
            .take()
            .map_or(Vec::new(), |release| release.history);
        history.retain(|(earlier, _)| *earlier < revision);
        history.push((revision, status.clone()));
        self.component("web").release = Some(LiveRelease {
            revision,
            status,
            description: "a hook failed".into(),
            mark: Some(ReleaseMark {
                site: "home".into(),
                revision,
                inputs: String::new(),
                content: None,
            }),
            chart: "web".into(),
            version: "1.0.0".into(),
            values: json!({}).into(),
            contents: Contents {
                manifests: Vec::new(),
                hooks: None,
                vocabulary: kedge_model::Vocabulary::default().into(),
            },
            may_have_crds: false,
            history,
        });
    }

    /// A component that has left Git, with one object still there.
    pub fn leave_component(&mut self, name: &str, after: &[&str]) {
        let entry = json!({"apiVersion": "v1", "kind": "ConfigMap", "namespace": name, "name": name, "late": false});
        let mark = json!({
            "format": 1, "site": "home", "namespace": name, "hasRelease": false, "objects": [entry], "applied": [],
            "after": after, "hidden": [], "letGo": false,
        });
        self.kubernetes()
            .marks
            .insert(name.into(), Ok(serde_json::from_value(mark).unwrap()));
        let entry = serde_json::from_value(entry).unwrap();
        self.component(name).prunables.push(kedge_model::Prunable {
            entry,
            terminating: false,
        });
    }
}

#[test]
fn a_revision_that_a_passing_error_of_the_api_has_failed_is_tried_again() {
    for (description, is_retried) in [
        ("Upgrade \"web\" failed: etcdserver: leader changed", true),
        (
            "Patch \"https://192.0.2.11:6443/apis/apps/v1\": unexpected EOF",
            true,
        ),
        ("etcdserver: request is too large", false),
        (
            "Post \"https://hook.web.svc:443/check\": connect: connection refused",
            false,
        ),
    ] {
        let mut world = World::healthy();
        world.upgrade_chart();
        let helm = world.step_of("upgrade component web").to_string();
        world.take(1, "upgrade component web");
        world.set_revision(2, ReleaseStatus::Failed);
        world.component("web").release.as_mut().unwrap().description = description.into();
        let expected = if is_retried {
            &helm
        } else {
            "record the failure"
        };
        assert_eq!(
            world.step_of("upgrade component web").to_string(),
            expected,
            "{description}"
        );
    }
}
