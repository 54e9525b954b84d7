//! The SDN: staged writes, the lock, and an apply that succeeds before any host has reloaded.

use kedge_sim::{Fault, Pve, Settings};
use serde_json::{Value, json};

use super::rig::{Form, Rig, pass};

const ZONE: Form = &[
    ("zone", "lab"),
    ("type", "vxlan"),
    ("peers", "127.1.0.1,127.1.0.2"),
];
const VNET: Form = &[("vnet", "blue"), ("zone", "lab"), ("tag", "50")];

async fn staged() -> Rig {
    let rig = Rig::with(Settings {
        bare: true,
        ..Settings::default()
    });
    rig.call("POST", "/cluster/sdn/zones", ZONE).await.data();
    rig.call("POST", "/cluster/sdn/vnets", VNET).await.data();
    rig
}

async fn apply(rig: &Rig, form: Form<'_>) {
    assert_eq!(
        rig.exit_status(rig.call("PUT", "/cluster/sdn", form).await.data())
            .await,
        "OK"
    );
}

async fn status_on(rig: &Rig, host: &str) -> Value {
    rig.get(&format!("/nodes/{host}/sdn/zones/lab/content"))
        .await[0]["status"]
        .take()
}

#[tokio::test(start_paused = true)]
async fn a_plain_list_shows_what_is_only_staged() {
    let rig = staged().await;
    assert_eq!(rig.get("/cluster/sdn/vnets").await[0]["tag"], 50);
    assert_eq!(rig.get("/cluster/sdn/vnets?running=1").await, json!([]));
    let row = rig.get("/cluster/sdn/vnets?pending=1").await[0].take();
    assert_eq!(
        (&row["state"], &row["tag"], &row["pending"]["tag"]),
        (&json!("new"), &Value::Null, &json!(50))
    );

    apply(&rig, &[]).await;
    rig.call("PUT", "/cluster/sdn/vnets/blue", &[("tag", "51")])
        .await
        .data();
    let row = rig.get("/cluster/sdn/vnets?pending=1").await[0].take();
    assert_eq!(
        (&row["state"], &row["tag"], &row["pending"]["tag"]),
        (&json!("changed"), &json!(50), &json!(51))
    );
}

#[tokio::test(start_paused = true)]
async fn an_apply_succeeds_before_the_hosts_have_reloaded_and_even_if_one_cannot() {
    let rig = staged().await;
    rig.inject(Fault::NetworkReloadFails {
        host: "pve2".into(),
    });
    apply(&rig, &[]).await;
    assert_eq!(status_on(&rig, "pve1").await, "pending");
    pass(20).await;
    assert_eq!(
        [status_on(&rig, "pve1").await, status_on(&rig, "pve2").await],
        ["available", "error"]
    );
}

#[tokio::test(start_paused = true)]
async fn the_lock_wants_nothing_staged_and_stays_unless_its_release_is_asked_for() {
    let rig = staged().await;
    rig.call("POST", "/cluster/sdn/lock", &[])
        .await
        .fails(500, "has pending changes");
    apply(&rig, &[]).await;
    let token = rig.call("POST", "/cluster/sdn/lock", &[]).await.data();
    let token = ("lock-token", token.as_str().unwrap());
    rig.call("PUT", "/cluster/sdn/vnets/blue", &[("tag", "51")])
        .await
        .fails(500, "invalid lock token");
    apply(&rig, &[token]).await;
    assert!(rig.sim.inspect().sdn.is_locked);
    apply(&rig, &[token, ("release-lock", "1")]).await;
    assert!(!rig.sim.inspect().sdn.is_locked);
}

#[tokio::test(start_paused = true)]
async fn version_8_has_no_lock() {
    let rig = Rig::with(Settings {
        pve: Pve::V8,
        ..Settings::default()
    });
    assert_eq!(rig.call("POST", "/cluster/sdn/lock", &[]).await.status, 501);
}

#[tokio::test(start_paused = true)]
async fn a_subnet_is_made_by_its_cidr_and_known_by_another_id() {
    let rig = staged().await;
    let add = |gateway| {
        [
            ("subnet", "127.1.9.0/24"),
            ("type", "subnet"),
            ("gateway", gateway),
        ]
    };
    rig.call("POST", "/cluster/sdn/vnets/blue/subnets", &add("127.1.8.1"))
        .await
        .fails(500, "is not in subnet");
    rig.call("POST", "/cluster/sdn/vnets/blue/subnets", &add("127.1.9.1"))
        .await
        .data();
    let row = rig.get("/cluster/sdn/vnets/blue/subnets").await[0].take();
    assert_eq!(
        [&row["subnet"], &row["cidr"]],
        ["lab-127.1.9.0-24", "127.1.9.0/24"]
    );
}

#[tokio::test(start_paused = true)]
async fn the_referee_sees_a_persons_edits_applied_and_a_lock_broken() {
    let rig = Rig::new();
    rig.sim.as_root("POST", "/cluster/sdn/zones", ZONE).unwrap();
    apply(&rig, &[]).await;
    rig.inject(Fault::HostNetworkEdited {
        host: "pve2".into(),
    });
    apply(&rig, &[]).await;
    rig.sim.as_root("POST", "/cluster/sdn/lock", &[]).unwrap();
    rig.call("DELETE", "/cluster/sdn/lock", &[("force", "1")])
        .await
        .data();
    let violations = format!("{:?}", rig.sim.stats().violations);
    assert_eq!(
        violations
            .matches("applied a person's staged network edits")
            .count(),
        2,
        "{violations}"
    );
    assert!(violations.contains("broke the SDN's lock"), "{violations}");
}
