"""The classes that users derive from, which join the steps of every protocol that has been released."""
