//! The Talos Image Factory.

use std::time::Duration;

use bytes::Bytes;
use http::Request;

use super::{Connector, Protocol, Tls};
use kedge_base::problem::Problem;
use kedge_model::{Factory, SchematicChoice, Trust};

/// The factory serves a schematic's images only once it has been sent that schematic.
pub(crate) async fn register(
    connector: &dyn Connector,
    factory: &Factory,
    schematic: &SchematicChoice,
) -> Result<(), Problem> {
    let Some(text) = &schematic.text else {
        return Ok(());
    };
    let failed = |why: &dyn std::fmt::Display| {
        Problem::new(format!(
            "cannot register the schematic at {}: {why}",
            factory.0
        ))
    };
    let request = Request::post(factory.url("schematics"))
        .header(http::header::CONTENT_TYPE, "application/yaml")
        .body(Bytes::from(text.clone()))
        .map_err(|error| failed(&error))?;
    let transport = connector.open(
        Protocol::for_public_url(&factory.url("")),
        &Tls {
            trust: Trust::SystemRoots,
            identity: None,
        },
    );
    let response = transport
        .map_err(|fault| failed(&fault))?
        .exchange(request, Duration::from_secs(30))
        .await;
    let response = response.map_err(|fault| failed(&fault))?;
    let reply: serde_json::Value = serde_json::from_slice(response.body()).unwrap_or_default();
    match reply["id"].as_str() {
        Some(id) if id == schematic.id => Ok(()),
        Some(id) => Err(
            failed(&format!("the factory names it {id}, not {}", schematic.id))
                .hint("give that id as `schematic`"),
        ),
        None => Err(failed(&response.status())),
    }
}
