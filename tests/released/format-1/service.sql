BEGIN TRANSACTION;
CREATE TABLE adapters (
	id VARCHAR NOT NULL, 
	user VARCHAR NOT NULL, 
	created DOUBLE NOT NULL, 
	session VARCHAR NOT NULL, 
	base VARCHAR NOT NULL, 
	lora JSON NOT NULL, 
	labels JSON NOT NULL, 
	served INTEGER NOT NULL, 
	changes INTEGER NOT NULL, 
	closed VARCHAR NOT NULL, 
	used DOUBLE NOT NULL, 
	PRIMARY KEY (id), 
	FOREIGN KEY(user) REFERENCES users (name), 
	FOREIGN KEY(session) REFERENCES sessions (id)
);
INSERT INTO "adapters" VALUES('d23f2b9cb87ab9207b20c8e0:train:0','admin',1.79854499508642840391e+09,'d23f2b9cb87ab9207b20c8e0','tiny','{"rank": 1, "seed": 1831737372607562940, "train_unembed": true, "train_mlp": true, "train_attn": true}','{}',5,3,'',1.79854499549264526363e+09);
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE checkpoints (
	id VARCHAR NOT NULL, 
	user VARCHAR NOT NULL, 
	created DOUBLE NOT NULL, 
	adapter VARCHAR NOT NULL, 
	folder VARCHAR NOT NULL, 
	size INTEGER NOT NULL, 
	labels JSON NOT NULL, 
	listed BOOLEAN NOT NULL, 
	used DOUBLE NOT NULL, 
	expires DOUBLE, 
	PRIMARY KEY (id), 
	FOREIGN KEY(user) REFERENCES users (name), 
	FOREIGN KEY(adapter) REFERENCES adapters (id)
);
INSERT INTO "checkpoints" VALUES('tinker://d23f2b9cb87ab9207b20c8e0:train:0/weights/kept','admin',1.79854499543196845057e+09,'d23f2b9cb87ab9207b20c8e0:train:0','b69950ca13fade576f0076dd',11914,'{}',1,1.79854499543198513991e+09,NULL);
INSERT INTO "checkpoints" VALUES('tinker://d23f2b9cb87ab9207b20c8e0:train:0/sampler_weights/kept','admin',1.79854499545497012145e+09,'d23f2b9cb87ab9207b20c8e0:train:0','17e4d283c0e384591844fa60',3946,'{}',1,1.79854499545498633383e+09,NULL);
CREATE TABLE jobs (
	id VARCHAR NOT NULL, 
	user VARCHAR NOT NULL, 
	created DOUBLE NOT NULL, 
	spec JSON NOT NULL, 
	on_client BOOLEAN NOT NULL, 
	priority INTEGER NOT NULL, 
	cpus DOUBLE NOT NULL, 
	memory_gb DOUBLE NOT NULL, 
	gpus INTEGER NOT NULL, 
	"after" VARCHAR NOT NULL, 
	reason VARCHAR NOT NULL, 
	queued DOUBLE NOT NULL, 
	starts INTEGER NOT NULL, 
	crashes INTEGER NOT NULL, 
	step INTEGER NOT NULL, 
	size INTEGER NOT NULL, 
	"key" VARCHAR, 
	steps INTEGER, 
	started DOUBLE, 
	ended DOUBLE, 
	result JSON, 
	state VARCHAR NOT NULL, 
	upload VARCHAR, 
	PRIMARY KEY (id), 
	UNIQUE (user, "key"), 
	FOREIGN KEY(user) REFERENCES users (name)
);
INSERT INTO "jobs" VALUES('456cbfc17d','admin',1.79854498677075171466e+09,'{"kind": "eval", "name": "first", "recipe": {"steps": 2, "model": {"name": "tiny"}, "rollout": {"tasks_per_step": 1, "group_size": 2, "max_tokens": 3}, "algorithm": {"entropy_weight": 0.1}, "env": {"name": "qa"}}, "upload": "66cb69ff4765c08f85d776d24058312467d776825e3325dd673c017a63d95187", "runs_code": false, "client": [], "priority": 0, "cpus": null, "memory_gb": null, "gpus": null}',0,0,1.0,4.0,0,'queued','',1.798544986770778656e+09,1,0,0,2429,'09ec9d6deb8abaab88fd28c135434a52',NULL,1.79854498679187726974e+09,1.79854499380816984172e+09,'{"reward": 0.0, "reward_max": 0.0, "episodes": 2, "unscored": 0, "errors": 0, "skipped": 0, "truncated": 2, "turns": 1.0, "reply_tokens": 3.0, "tool_calls": 0, "tool_errors": 0, "env/exact": 0.0, "env/f1": 0.0, "reward_interval": [0.0, 0.6576280471103807], "tasks": 2, "pass@1": 0.0}','finished','admin/66cb69ff4765c08f85d776d24058312467d776825e3325dd673c017a63d95187');
INSERT INTO "jobs" VALUES('2147611438','admin',1.79854499410074567793e+09,'{"kind": "train", "name": "paused", "recipe": {"steps": 1000, "model": {"name": "tiny"}, "rollout": {"tasks_per_step": 1, "group_size": 2, "max_tokens": 3}, "algorithm": {"entropy_weight": 0.1}, "env": {"name": "qa"}}, "upload": "66cb69ff4765c08f85d776d24058312467d776825e3325dd673c017a63d95187", "runs_code": false, "client": [], "priority": 0, "cpus": null, "memory_gb": null, "gpus": null}',0,0,1.0,4.0,0,'paused','',1.79854499410077381133e+09,1,0,2,77676,'bfe05f3c5d8752c3f04005b18b5503bb',1000,1.79854499411521029468e+09,NULL,NULL,'paused','admin/66cb69ff4765c08f85d776d24058312467d776825e3325dd673c017a63d95187');
CREATE TABLE keys (
	id VARCHAR NOT NULL, 
	user VARCHAR NOT NULL, 
	created DOUBLE NOT NULL, 
	digest VARCHAR NOT NULL, 
	revoked BOOLEAN NOT NULL, 
	PRIMARY KEY (id), 
	UNIQUE (digest), 
	FOREIGN KEY(user) REFERENCES users (name)
);
INSERT INTO "keys" VALUES('1bca41d1','admin',1.79854498637785172468e+09,'05648fd0dd5ff4ec416c6dfaa02a9e7ef442b46edc59f88e73741c58896a7cc5',0);
CREATE TABLE samplers (
	id VARCHAR NOT NULL, 
	user VARCHAR NOT NULL, 
	created DOUBLE NOT NULL, 
	session VARCHAR NOT NULL, 
	base VARCHAR NOT NULL, 
	path VARCHAR, 
	PRIMARY KEY (id), 
	FOREIGN KEY(user) REFERENCES users (name), 
	FOREIGN KEY(session) REFERENCES sessions (id)
);
INSERT INTO "samplers" VALUES('d23f2b9cb87ab9207b20c8e0:sample:0','admin',1.79854499547462940217e+09,'d23f2b9cb87ab9207b20c8e0','tiny','tinker://d23f2b9cb87ab9207b20c8e0:train:0/sampler_weights/kept');
CREATE TABLE sessions (
	id VARCHAR NOT NULL, 
	user VARCHAR NOT NULL, 
	created DOUBLE NOT NULL, 
	labels JSON NOT NULL, 
	seen DOUBLE NOT NULL, 
	finished BOOLEAN NOT NULL, 
	PRIMARY KEY (id), 
	FOREIGN KEY(user) REFERENCES users (name)
);
INSERT INTO "sessions" VALUES('d23f2b9cb87ab9207b20c8e0','admin',1.79854499494825673102e+09,'{}',1.79854499546929359442e+09,0);
CREATE TABLE uploads (
	id VARCHAR NOT NULL, 
	user VARCHAR NOT NULL, 
	created DOUBLE NOT NULL, 
	size INTEGER NOT NULL, 
	PRIMARY KEY (id), 
	FOREIGN KEY(user) REFERENCES users (name)
);
INSERT INTO "uploads" VALUES('admin/66cb69ff4765c08f85d776d24058312467d776825e3325dd673c017a63d95187','admin',1.79854499408300089833e+09,448);
CREATE TABLE users (
	name VARCHAR NOT NULL, 
	rights JSON NOT NULL, 
	usage DOUBLE NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "users" VALUES('admin','{"role": "admin", "runs_code": true, "share": 1, "max_priority": 100, "cpus": null, "memory_gb": null, "gpus": null, "max_jobs": 1000, "storage_gb": 100}',2.66449085329981183445e-01);
INSERT INTO "users" VALUES('reader','{"role": "user", "runs_code": false, "share": 2.0, "max_priority": 0, "cpus": null, "memory_gb": null, "gpus": null, "max_jobs": 5, "storage_gb": 100}',0.0);
CREATE INDEX ix_keys_user ON keys (user);
CREATE INDEX ix_uploads_user ON uploads (user);
CREATE INDEX ix_jobs_user ON jobs (user);
CREATE INDEX ix_jobs_state ON jobs (state);
CREATE INDEX ix_jobs_upload ON jobs (upload);
CREATE INDEX ix_jobs_created ON jobs (created);
CREATE INDEX ix_jobs_totals ON jobs (user, state, size);
CREATE INDEX ix_sessions_user ON sessions (user);
CREATE INDEX ix_adapters_user ON adapters (user);
CREATE INDEX ix_adapters_session ON adapters (session);
CREATE INDEX ix_checkpoints_adapter ON checkpoints (adapter);
CREATE INDEX ix_checkpoints_user ON checkpoints (user);
CREATE INDEX ix_samplers_user ON samplers (user);
CREATE INDEX ix_samplers_session ON samplers (session);
COMMIT;
