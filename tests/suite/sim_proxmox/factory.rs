//! The Image Factory's ids.

use kedge_sim::{EMPTY_SCHEMATIC, Fault, Refusal, Simulator};
use sha2::{Digest, Sha256};

use super::rig::Rig;

/// The id, or the complaint.
pub async fn post_schematic(simulator: &Simulator, text: &str) -> Result<String, String> {
    let session = simulator
        .dial(simulator.settings().factory_address().into(), None)
        .unwrap();
    let response = session
        .call(
            http::Request::post("/schematics")
                .body(text.to_owned().into())
                .unwrap(),
        )
        .await
        .unwrap();
    let body = String::from_utf8(response.body().data.to_vec()).unwrap();
    match response.status().as_u16() {
        201 => Ok(
            serde_json::from_str::<serde_json::Value>(&body).unwrap()["id"]
                .as_str()
                .unwrap()
                .to_owned(),
        ),
        _ => Err(body),
    }
}

#[tokio::test(start_paused = true)]
async fn the_id_is_the_hash_of_the_factorys_own_encoding() {
    let sim = Rig::new().sim;
    assert_eq!(
        post_schematic(&sim, "customization:\r\n  systemExtensions: {}")
            .await
            .unwrap(),
        EMPTY_SCHEMATIC
    );
    let sent = "customization: {systemExtensions: {officialExtensions: [b/b, a/a]}, extraKernelArgs: ['-x', '1', '*']}";
    let encoded = "customization:\n    extraKernelArgs:\n        - -x\n        - \"1\"\n        - '*'\n    \
        systemExtensions:\n        officialExtensions:\n            - b/b\n            - a/a\n";
    assert_eq!(
        post_schematic(&sim, sent).await.unwrap(),
        hex::encode(Sha256::digest(encoded))
    );
}

#[tokio::test(start_paused = true)]
async fn a_wrong_schematic_is_refused_and_the_factory_can_go_down() {
    let rig = Rig::new();
    assert!(
        post_schematic(&rig.sim, "customisation: {}")
            .await
            .unwrap_err()
            .contains("customisation")
    );
    assert!(
        post_schematic(&rig.sim, "customization: {meta: 5}")
            .await
            .is_err()
    );
    assert!(post_schematic(&rig.sim, "a: [").await.is_err());
    rig.inject(Fault::FactoryUnreachable);
    assert_eq!(
        rig.sim
            .dial(rig.sim.settings().factory_address().into(), None)
            .err(),
        Some(Refusal::Closed)
    );
}
