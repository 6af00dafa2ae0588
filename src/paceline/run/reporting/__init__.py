"""What a run tells the outside: logged values, the files of its folder, status and progress."""
