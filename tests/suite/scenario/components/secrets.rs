//! What came from an encrypted file stays hidden, in errors and after Git has dropped it.

use kedge_model::{FindingKind, Redactor};
use serde_json::{Value, json};

use super::{built, edit, object};
use crate::scenario::lab::{assert_finds, interactive};

const SHOP: &str = "k8s/shop/shop.yaml";
const TOKEN: &str = "Vk83Walrus";

#[tokio::test(start_paused = true)]
async fn a_value_stays_hidden_after_its_file_is_no_longer_encrypted() {
    let mut lab = built().await;
    let shop = |text: &str| {
        format!(
            "apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: shop}}\ndata: {{open: {text}}}\n"
        )
    };
    lab.seal(SHOP, &shop(TOKEN));
    lab.converge().await;
    lab.write(SHOP, &shop("always"));
    let planned = lab.plan().await;
    let field = &planned.changes[0].fields[0];
    assert_eq!(
        (field.old.as_deref(), field.new.as_deref()),
        (Some("(redacted)"), Some("always"))
    );
    lab.converge().await;
    edit(&lab, "ConfigMap", "shop", json!({"data": {"open": TOKEN}}));
    lab.converge().await;
    assert!(
        !format!("{:?}", lab.events()).contains(TOKEN),
        "{}",
        lab.transcript()
    );
}

#[tokio::test(start_paused = true)]
async fn a_failure_that_an_earlier_release_stored_is_not_quoted() {
    let mut lab = built().await;
    lab.change(
        "k8s/store/store.yaml",
        "store:1'}]",
        "store:2'}], nodeSelector: {gpu: 'yes'}",
    );
    lab.apply(interactive()).await;
    let stored = object(&lab, "ConfigMap", "kedge-component-store")["data"]["mark"].take();
    let mut mark: Value = serde_json::from_str(stored.as_str().unwrap()).unwrap();
    let failure =
        json!({"reason": format!("the update failed: {TOKEN} is invalid"), "redacted": null});
    json_patch::merge(&mut mark, &json!({"effort": {"failure": failure}}));
    edit(
        &lab,
        "ConfigMap",
        "kedge-component-store",
        json!({"data": {"mark": mark.to_string()}}),
    );
    let report = lab.plan().await;
    assert_finds(&report, FindingKind::Halted, &["an object is invalid"]);
    assert!(!format!("{report:?}").contains(TOKEN));
}

#[test]
fn a_secret_that_looks_like_a_place_is_not_taken_for_one() {
    for (error, told) in [
        (
            "execution error at (db/templates/a.yaml:3:4): walrus/templates/walrus.yaml:1",
            "the chart's `fail` or `required` stops it, at db/templates/a.yaml:3",
        ),
        ("bad: walrus/templates/walrus.yaml:1", "an error"),
        (
            r#"Service "walrus" is invalid: spec.ports[0].port: Invalid value: 7"#,
            "an object is invalid, at spec.ports[0].port",
        ),
        (
            r#"Service "10.20.30.40" is invalid: data[walrus]: Invalid value"#,
            "an object is invalid",
        ),
    ] {
        assert_eq!(
            Redactor::strict().error(error),
            format!("{told} (the text is withheld, since it may quote a secret)")
        );
    }
}
