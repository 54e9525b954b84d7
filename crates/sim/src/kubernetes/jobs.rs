//! The Job controller. Each Job runs one pod, which succeeds.

use serde_json::json;

use super::object::{Controller, Object};
use super::store::{JOBS, PODS, Store, timestamp};
use super::workloads::create_pod;
use crate::guests::timeline::{Timeline, Wait};

pub fn run(store: &mut Store, timeline: &mut Timeline) {
    for job in store.all(JOBS).cloned().collect::<Vec<_>>() {
        let spec = &job.json["spec"];
        if spec["template"].is_object()
            && spec["suspend"] != true
            && job.json["status"]["conditions"].is_null()
        {
            run_job(store, &job, timeline);
        }
    }
}

fn run_job(store: &mut Store, job: &Object, timeline: &mut Timeline) {
    let uid = &job.json["metadata"]["uid"];
    let has_finished = store
        .all(PODS)
        .find(|pod| {
            pod.parsed.controller == Controller::Job
                && pod.json["metadata"]["ownerReferences"][0]["uid"] == *uid
        })
        .map(|pod| pod.parsed.finished);
    if has_finished == Some(false) || !timeline.elapsed(job.parsed.serial, Wait::Controller) {
        return;
    }
    if has_finished.is_none() {
        let owner = json!({"kind": "Job", "name": job.name, "uid": uid});
        let template = &job.json["spec"]["template"];
        return create_pod(store, &job.namespace, owner, template, None, timeline);
    }
    let status = json!({
        "succeeded": 1,
        "completionTime": timestamp(timeline.now()),
        "conditions": [{"type": "Complete", "status": "True"}],
    });
    store.amend(JOBS, &job.namespace, &job.name, &json!({"status": status}));
}
