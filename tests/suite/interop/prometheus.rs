//! The metrics, the alert rules and the dashboard's queries, judged by promtool.

use std::collections::BTreeSet;
use std::fs::File;

use kedge_sim::GuestFault;
use kedge_sim::guests::Service;
use regex::Regex;
use serde_json::{Value, json};

use crate::process::{CLUSTER, Site, eventually};
use crate::support::programs::Run;

const RULES: &str = include_str!("../../../deploy/prometheus-rules.yaml");
const DASHBOARD: &str = include_str!("../../../deploy/grafana-dashboard.json");

#[test]
#[ignore = "interop"]
fn rules_fire_on_a_troubled_daemons_own_metrics_and_not_on_a_calm_ones() {
    let site = Site::of(2);
    let policy = format!(
        "policy:\n  snapshots: {{s3: {{endpoint: '{}', bucket: backups, accessKey: &key {{secret: proxmox.token}}, secretKey: *key}}}}\n",
        site.sim().factory_url()
    );
    site.change(CLUSTER, "policy:\n", &policy);
    site.commit();
    site.configure("alerts: [{type: webhook, url: 'http://127.0.0.1:1'}]");
    let daemon = site.daemon_in_sync();
    eventually("a copy in S3", || {
        site.status()["snapshots"][0]["newestInS3"].is_string()
    });
    let calm = daemon.get("/metrics").1;
    site.control("pause").succeed();
    site.sim()
        .as_root("DELETE", "/cluster/ha/resources/vm:5001021", &[])
        .unwrap();
    site.change(CLUSTER, "disk: 20", "disk: 10");
    site.commit();
    eventually("a refusal", || {
        site.status()["clusters"][0]["state"] == "blocked"
    });
    let fault = GuestFault::UnhealthyWithConfig {
        service: Service::Etcd,
        text: "nameservers".into(),
        node: None,
    };
    site.sim().inject(fault).unwrap();
    site.sim().inject(kedge_sim::Fault::S3Down).unwrap();
    site.change(CLUSTER, "policy:\n", "policy:\n  healthTimeout: 2s\n");
    site.commit();
    std::fs::remove_dir_all(site.home().join("state/snapshots")).unwrap();
    eventually("a degraded cluster, and no snapshot", || {
        ["degraded", "overdue"].iter().all(|kind| {
            daemon
                .get("/metrics")
                .1
                .contains(&format!("kind=\"{kind}\""))
        })
    });
    eventually("S3's outage", || {
        site.status()["snapshots"][0]["errors"][0].is_object()
    });
    site.change(CLUSTER, "cores:", "croes:");
    site.commit();
    site.control("sync").run();
    let troubled = daemon.get("/metrics").1;
    let both = format!("{calm}{troubled}");

    site.write("../metrics", &troubled);
    site.real("promtool check metrics")
        .stdin(File::open(site.home().join("metrics")).unwrap())
        .succeed();
    let names = |text| {
        BTreeSet::from_iter(
            Regex::new("kedge_[a-z0-9_]+")
                .unwrap()
                .find_iter(text)
                .map(|it| it.as_str()),
        )
    };
    assert_eq!(
        &(&names(RULES) | &names(DASHBOARD)) - &names(&both),
        BTreeSet::new(),
        "no such metrics"
    );
    let documented = include_str!("../../../docs/operations.md");
    assert_eq!(
        &names(&both) - &names(documented),
        BTreeSet::new(),
        "undocumented metrics"
    );
    let alerts = RULES
        .lines()
        .filter_map(|line| line.trim().strip_prefix("- alert: "));
    alerts.for_each(|alert| assert!(documented.contains(alert), "{alert} is undocumented"));

    let panels = serde_json::from_str::<Value>(DASHBOARD).unwrap()["panels"].take();
    let queries = panels.as_array().unwrap().iter().map(
        |it| json!({"record": format!("panel{}", it["id"]), "expr": it["targets"][0]["expr"]}),
    );
    site.write(
        "../panels.yaml",
        &json!({"groups": [{"name": "panels", "rules": Vec::from_iter(queries)}]}).to_string(),
    );
    site.write("../rules.yaml", RULES);
    site.real("promtool check rules rules.yaml panels.yaml")
        .succeed();

    let case = |metrics: &str, firing: &[&str]| {
        let samples = metrics
            .lines()
            .chain(["up{job=\"kedge\"} 1"])
            .filter(|line| !line.starts_with('#'));
        let steady = |(series, value)| json!({"series": series, "values": format!("{value}+0x60")});
        let expected = firing
            .iter()
            .map(|name| json!({"labels": format!("{{alertname=\"{name}\"}}"), "value": 1}));
        let expression = r#"group by (alertname) (ALERTS{alertstate="firing"})"#;
        json!({
            "interval": "1m",
            "input_series": Vec::from_iter(samples.filter_map(|line| line.rsplit_once(' ')).map(steady)),
            "promql_expr_test": [{"expr": expression, "eval_time": "45m", "exp_samples": Vec::from_iter(expected)}],
        })
    };
    let firing = [
        "KedgeClusterDegraded",
        "KedgeClusterStuck",
        "KedgeCommitRejected",
        "KedgeDriftRemains",
        "KedgeSnapshotOverdue",
        "KedgeSnapshotsFailing",
    ];
    let tests = [case(&calm, &[]), case(&troubled, &firing)];
    site.write(
        "../tests.yaml",
        &json!({"rule_files": ["rules.yaml"], "tests": tests}).to_string(),
    );
    site.real("promtool test rules tests.yaml").succeed();
}
