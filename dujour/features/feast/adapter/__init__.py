"""The only code that depends on Feast's storage formats and private interfaces.

Feast's online stores write one row at a time, read every feature, and can neither correct a day nor remove an entity.
This package reads and writes their formats directly, and a contract test compares it with the plain SDK. Importing
Feast takes seconds, so only `encoding`, `batch_engine` and `import_cleanup` do so at import time.
"""
