//! The access log, JSON logs, and a request's id on its way.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::pool::{Pool, SECRET};
use crate::support::*;

const ID: &str = "x-nearside-request-id";
const LOGS: &str = "\n[log]\nformat = \"json\"\naccess = true\n";

fn log_everything(setup: &mut Setup) {
    setup.tables += LOGS;
    setup.env.push(("NEARSIDE_LOG", "trace".into()));
}

fn id_of(reply: &Reply) -> Result<&str> {
    reply.header(ID).or(reply.header("x-amz-request-id")).context("the reply has no id")
}

fn lines(text: &str) -> Result<Vec<Value>> {
    let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| serde_json::from_str(line).with_context(|| line.to_owned())).collect()
}

async fn entry(node: &Node, id: &str) -> Result<Value> {
    let find = || Ok(lines(&node.process.output())?.into_iter().find(|line| line["request_id"] == id));
    until("the request is logged", async || find().map(|found| found.is_some())).await?;
    find()?.context("no line")
}

#[track_caller]
fn assert_has(line: &Value, fields: Value) {
    for (name, value) in fields.as_object().unwrap() {
        assert_eq!(&line[name], value, "{name} in {line}");
    }
}

#[tokio::test]
async fn each_request_has_a_line_once_the_log_is_on() -> Result<()> {
    let mut rig = Rig::with(FOREVER).await?;
    let path = "data/a \"b\"\né";
    rig.put_warm(path, BLOCK + 10).await?;
    assert_eq!(rig.node.process.output(), "");
    rig.node.setup.tables += "[log]\naccess = true";
    rig.node.setup.save()?;
    until("the log is on", async || Ok(rig.node.process.log().contains("changed=\"log.access\""))).await?;
    let logged = async |reply: Reply| entry(&rig.node, id_of(&reply)?).await;

    let hit = rig.via.get(path).range("5-").await?;
    let expected = json!({
        "method": "GET", "bucket": "data", "key": "a \"b\"\né", "access_key": "admin", "rule": "data/", "status": 206,
        "source": "hit", "range": "bytes=5-", "sent_bytes": BLOCK + 5, "is_complete": true, "origin_request_id": null,
    });
    assert_has(&logged(hit).await?, expected);
    let put = logged(rig.via.put("data/new", "four").await?).await?;
    let at_origin = rig.store.requests().last().context("no request")?.request_id();
    assert_has(&put, json!({ "status": 200, "received_bytes": 4, "origin_request_id": at_origin }));
    let refused = Client::new(rig.node.listen, Some(Keys::new("admin", "wrong"))).get(path).await?;
    assert_eq!(Some(refused.element("RequestId")?.as_str()), refused.header(ID));
    assert_has(&logged(refused).await?, json!({ "status": 403, "error": "SignatureDoesNotMatch", "access_key": null }));

    rig.put("data/cut", MIB);
    rig.store.fail(1, Fault::CutBody(KIB), on("GET", "data/cut"));
    rig.store.fail_always(Fault::Error(403, "AccessDenied"), on("GET", "data/cut"));
    let cut = rig.via.get("data/cut").header("cache-control", "no-store").header(ID, "00000000000000AB");
    assert!(cut.await.is_err());
    assert_has(&entry(&rig.node, "00000000000000AB").await?, json!({ "is_complete": false, "source": "bypass" }));
    Ok(())
}

#[tokio::test]
async fn one_id_goes_from_the_client_through_a_peer_to_the_origin() -> Result<()> {
    let pool = Pool::set_up(2, |_, setup| log_everything(setup)).await?;
    let (path, data) = pool.put_owned_by(1, 2 * BLOCK).await?;
    let reply = pool.via(0).get(&path).await?;
    let id = id_of(reply.holds(&data))?;

    assert!(pool.store.requests().len() >= 2);
    for request in pool.store.requests() {
        assert_eq!(request.header(ID), Some(id));
        assert!(request.header("user-agent").is_some_and(|agent| agent.ends_with(id)));
    }
    let is_fetch = |line: &Value| line["request_id"] == id && line["message"] == "asked the origin";
    assert!(lines(&pool.nodes[1].process.log())?.iter().any(is_fetch));
    assert_has(&entry(&pool.nodes[0], id).await?, json!({ "sent_bytes": 2 * BLOCK }));

    let odd = pool.via(0).head(&path).header(ID, "not an id").await?;
    assert_eq!(id_of(odd.is(200))?.len(), 16);
    Ok(())
}

#[tokio::test]
async fn no_log_holds_a_secret_a_signature_or_a_token() -> Result<()> {
    let pool = Pool::set_up(2, |_, setup| log_everything(setup)).await?;
    let (path, _) = pool.put_owned_by(1, KIB).await?;
    let (via, customer_key) = (pool.via(0), [7; 32]);
    let with_token = Client::new(via.addr, Some(Keys { token: Some("a-session-token".into()), ..keys("admin") }));
    let mut hidden = vec![SECRET.to_owned(), "secret-of-".to_owned(), "a-session-token".to_owned()];
    hidden.push("BwcHBwcHBwcHBwcH".to_owned());
    let presigned = |client: &Client| client.get(&path).presign(Duration::from_secs(600));
    let mut escaped = presigned(&with_token)?;
    *escaped.uri_mut() = escaped.uri().to_string().replace('?', "%3F").parse()?;
    let requests = [
        via.get(&path).build()?,
        presigned(&via)?,
        presigned(&with_token)?,
        escaped,
        with_token.get(&path).build()?,
        with_customer_key(via.put("data/sealed", "x"), &customer_key).build()?,
    ];
    let signature_in = |text: &str| Some(text.split_once("Signature=")?.1.chars().take(64).collect::<String>());
    for request in requests {
        let text = format!("{} {:?}", request.uri(), request.headers().get("authorization").map(|it| it.to_str()));
        hidden.push(signature_in(&text).context("no signature")?);
        entry(&pool.nodes[0], id_of(&via.send(request).await?)?).await?;
    }
    hidden.extend(pool.store.requests().iter().filter_map(|request| signature_in(request.header("authorization")?)));
    for node in &pool.nodes {
        let logs = node.process.log() + &node.process.output();
        assert!(lines(&node.process.log())?.iter().any(|line| line["level"] == "debug"));
        assert_eq!(hidden.iter().find(|hidden| logs.contains(*hidden)), None);
    }
    Ok(())
}
