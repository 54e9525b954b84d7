mod diff;
mod mistakes;
mod patch;
mod pki;
mod render;
mod schema;
mod schematic;
mod site;
