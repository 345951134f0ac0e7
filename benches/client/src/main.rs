//! The parts of the benchmarks for which Python is too slow. `benches/load.py` and `benches/scenarios` run it.

mod connection;
mod load;
mod multiply;
mod requests;

use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

use crate::load::{End, Plan};
use crate::requests::Requests;

const USAGE: &str = "usage:
  bench-client loop|once FILE OFFSET PORT THREADS CONNECTIONS SECONDS|stdin
      Sends the requests of FILE to PORT on loopback, from OFFSET on: round and round, or each once. It stops after
      SECONDS at the latest, or when its standard input ends, and prints its totals as JSON.
  bench-client multiply CACHE ORIGIN_HOST:PORT BUCKET/KEY COUNT
      Adds copies of a small object to a stopped node's cache until there are COUNT. KEY ends in zeroes, in whose
      place the copies have their numbers.";

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).map(|it| it.to_string_lossy().into_owned()).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [mode @ ("loop" | "once"), file, offset, port, threads, connections, end] => {
            let end = match end {
                "stdin" => End::WithStdin,
                seconds => End::After(Duration::try_from_secs_f64(number(seconds, "SECONDS")?).context("SECONDS")?),
            };
            let plan = Plan {
                port: number(port, "PORT")?,
                threads: number(threads, "THREADS")?,
                connections: number(connections, "CONNECTIONS")?,
                end,
            };
            let requests = Requests::open(Path::new(file), number(offset, "OFFSET")?, mode == "loop")?;
            println!("{}", load::run(&plan, requests)?);
            Ok(())
        }
        ["multiply", cache, origin, name, count] => {
            multiply::run(&Path::new(cache).join("segments"), origin, name, number(count, "COUNT")?)
        }
        _ => bail!(USAGE),
    }
}

fn number<T: FromStr<Err: Display>>(text: &str, name: &str) -> Result<T> {
    text.parse().map_err(|error| anyhow!("{name} cannot be {text:?}: {error}"))
}
