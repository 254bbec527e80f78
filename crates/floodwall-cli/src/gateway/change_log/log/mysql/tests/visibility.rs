use std::{sync::Arc, thread};

use testbed::{MariaDb, eventually};

use super::{Event, Log, Mark, Reading};

/// Waits for a replica that never comes, between writing the binlog and committing.
fn hold_commits(server: &MariaDb) {
    server.execute(if server.is_mysql() {
        "SET GLOBAL rpl_semi_sync_source_timeout = 60000, GLOBAL rpl_semi_sync_source_enabled = ON"
    } else {
        "SET GLOBAL rpl_semi_sync_master_timeout = 60000, GLOBAL rpl_semi_sync_master_enabled = ON,
         GLOBAL rpl_semi_sync_master_wait_point = AFTER_SYNC"
    });
}

fn release_commits(server: &MariaDb) {
    let role = if server.is_mysql() { "source" } else { "master" };
    server.execute(&format!("SET GLOBAL rpl_semi_sync_{role}_enabled = OFF"));
}

async fn next_mark(reading: &mut Reading<'_>) -> Mark {
    loop {
        for event in reading.next().await.unwrap() {
            if let Event::Commit { mark } = event {
                return mark;
            }
        }
    }
}

async fn is_visible(reading: &Reading<'_>, mark: &Mark) -> bool {
    reading.log.are_visible(&[mark]).await.unwrap() == [true]
}

async fn a_held_commit_is_not_visible(server: &Arc<MariaDb>, before_write: &str) {
    let stars = || server.execute("SELECT stars FROM shop");
    let mut reading = Reading::start(server, "shop").await;
    server.execute("UPDATE shop SET stars = stars + 1");
    let (done, old) = (next_mark(&mut reading).await, stars());

    hold_commits(server);
    let (sql, shared) =
        (format!("{before_write} UPDATE shop SET stars = stars + 1"), server.clone());
    let writer = thread::spawn(move || shared.execute(&sql));
    let held = next_mark(&mut reading).await;
    let present = reading.log.mark_present().await.unwrap();
    // Without GTIDs, the server's count of unfinished commits is not zero here.
    assert_eq!(
        reading.log.are_visible(&[&done, &held, &present]).await.unwrap(),
        [true, false, false]
    );
    // A reader that starts now must either get the commit, or wait for it.
    let late = reading.log.attach(&reading.catalog, None).await.unwrap();
    let starts_before = late.start.offset.1 < end_of_log(server);
    assert_eq!(is_visible(&reading, &late.earlier).await, starts_before);
    assert_eq!(stars(), old);

    release_commits(server);
    for mark in [&held, &present, &late.earlier] {
        eventually("the commit is visible", async || is_visible(&reading, mark).await).await;
        assert_ne!(stars(), old);
    }
    writer.join().unwrap();
}

fn end_of_log(server: &MariaDb) -> u64 {
    let files = server.execute("SHOW BINARY LOGS");
    files.lines().last().unwrap().split('\t').nth(1).unwrap().parse().unwrap()
}

#[tokio::test]
async fn a_commit_counts_as_visible_only_once_a_load_would_see_it() {
    let server = &Arc::new(MariaDb::start_with_binlog(&[]));
    server.execute("CREATE TABLE shop (stars int); INSERT INTO shop VALUES (1)");
    if server.is_mysql() {
        server.execute("INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'");
    }
    a_held_commit_is_not_visible(server, "").await;
    if server.is_mysql() && server.execute("SELECT @@gtid_mode") == "OFF" {
        server.execute(
            "SET GLOBAL enforce_gtid_consistency = ON; SET GLOBAL gtid_mode = OFF_PERMISSIVE;
             SET GLOBAL gtid_mode = ON_PERMISSIVE; SET GLOBAL gtid_mode = ON",
        );
        a_held_commit_is_not_visible(server, "").await;
        a_held_commit_is_not_visible(server, "SET gtid_next = 'AUTOMATIC:Batch';").await;
    }
}
